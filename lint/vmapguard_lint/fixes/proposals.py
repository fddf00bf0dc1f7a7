"""Which rule has which fix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from vmapguard_lint.findings import Fix
from vmapguard_lint.fixes import factories, imports, inplace, tags, where
from vmapguard_lint.fixes.editing import Surroundings
from vmapguard_lint.flow.events import Event


@dataclass(frozen=True)
class Fixer:
    propose: Callable[[Any, Surroundings], Fix | None]
    description: str
    """A sentence for the rule's page, whose subject is the option."""
    is_safe: bool = False


FIXERS = {
    "VG101": Fixer(
        where.use_where,
        "turns an `if`/`elif` chain of returns into `torch.where`. Then every branch is computed for every "
        "sample, and a NaN in a branch that is not taken can reach the gradient.",
    ),
    "VG104": Fixer(
        factories.use_batched_factory,
        "turns `torch.zeros`, `ones`, `empty` and `full`, and their `_like` forms, into `new_zeros` and so "
        "on of a batched tensor. The dtype stays; the device becomes that tensor's.",
    ),
    "VG201": Fixer(
        inplace.use_plain_op,
        "replaces an in-place op that falls back by its plain form, if that has a batching rule. The result "
        "is copied back where other code may see the tensor. That takes more memory, and a variable that is "
        "rebound can get a wider dtype.",
    ),
    "VG301": Fixer(
        tags.add_pointwise_tag,
        "adds the tag. The linter does not see kernels that are written in C++, so check those first.",
    ),
    "VG401": Fixer(imports.use_torch_vmap, "imports or calls `torch.vmap` instead.", is_safe=True),
}


def propose(code: str, event: Event, around: Surroundings) -> Fix | None:
    fix = FIXERS[code].propose(event, around) if code in FIXERS else None
    if fix is None or not all(map(event.spot.module.positions.is_exact, fix.edits)):
        return None
    return replace(fix, is_safe=FIXERS[code].is_safe)
