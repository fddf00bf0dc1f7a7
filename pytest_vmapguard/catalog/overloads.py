"""What vmap does with one aten overload, as the dispatcher and the schema tell."""

from dataclasses import dataclass

from pytest_vmapguard.catalog.loops import Loop
from pytest_vmapguard.catalog.outcomes import Cause, Outcome


@dataclass(frozen=True)
class Handling:
    """How one of the two vmaps treats an op that is given a batched tensor."""

    outcome: Outcome
    cause: Cause | None = None

    def encode(self) -> str:
        return self.outcome.value if self.cause is None else self.cause.value

    @classmethod
    def decode(cls, word: str) -> "Handling":
        try:
            return cls(Outcome(word))
        except ValueError:
            return cls(Outcome.RAISES, Cause(word))


@dataclass(frozen=True)
class Op:
    """An overload such as `aten::lerp_.Scalar`.

    Its tags are among: pointwise, view, mutating, random, dynamic-shape, data-dependent, cuda-only, and
    composite, which marks an op that autograd splits into others before `vmap(grad(f))` batches it.
    """

    name: str
    vmap: Handling
    legacy: Handling
    tags: frozenset[str]
    loop: Loop | None = None
    """When its rule for `torch.vmap` loops inside. That is measured, and stored in a table of its own."""

    def encode(self) -> str:
        return " ".join([self.vmap.encode(), self.legacy.encode(), *sorted(self.tags)])

    @classmethod
    def decode(cls, name: str, row: str, loop: Loop | None = None) -> "Op":
        vmap, legacy, *tags = row.split()
        return cls(name, Handling.decode(vmap), Handling.decode(legacy), frozenset(tags), loop)
