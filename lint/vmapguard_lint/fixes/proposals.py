"""Which rule has which fix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from vmapguard_lint.events import Event
from vmapguard_lint.fixes import add_tag, batched_factory, plain_op, torch_vmap, where
from vmapguard_lint.fixes.editing import Surroundings
from vmapguard_lint.rule import Fix


@dataclass(frozen=True)
class Fixer:
    propose: Callable[[Any, Surroundings], Fix | None]
    description: str
    """A sentence for the rule's page, whose subject is the option."""
    is_safe: bool = False


FIXERS = {
    "VG101": Fixer(
        where.use_where,
        "turns an `if`/`elif` chain of returns into `torch.where`, which computes every branch for every "
        "sample. So the branches must have one shape, and be made of ops that have a finite derivative "
        "everywhere: a `sqrt`, a `log`, an `exp` or a division by a variable gets no fix. The result has the "
        "dtype that stacking the results of a loop gives. An input that is infinite or NaN can still reach "
        "the gradient through a branch that is not taken.",
    ),
    "VG104": Fixer(
        batched_factory.use_batched_factory,
        "turns `torch.zeros`, `ones`, `empty` and `full`, and their `_like` forms, into `new_zeros` and so "
        "on of a batched tensor. The dtype stays; the device becomes that tensor's.",
    ),
    "VG201": Fixer(
        plain_op.use_plain_op,
        "replaces an in-place op by its plain form, if the catalog rules out a fallback for that call. A "
        "variable is rebound only if its tensor is new and nothing else can see it. Otherwise the result is "
        "copied back, which keeps aliases, the dtype and the gradient. Both take more memory.",
    ),
    "VG301": Fixer(
        add_tag.add_pointwise_tag,
        "adds the tag. The linter does not see kernels that are written in C++, so check those first.",
    ),
    "VG401": Fixer(
        torch_vmap.use_torch_vmap,
        "imports or calls `torch.vmap` instead. The legacy vmap stays in a file that has code which only it "
        "can run, such as an `autograd.Function` or `backward`.",
        is_safe=True,
    ),
}


def propose(code: str, event: Event, around: Surroundings) -> Fix | None:
    fix = FIXERS[code].propose(event, around) if code in FIXERS else None
    if fix is None or not all(map(event.spot.module.positions.is_exact, fix.edits)):
        return None
    return replace(fix, is_safe=FIXERS[code].is_safe)
