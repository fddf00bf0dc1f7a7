"""What the interpreter knows of a value.

Every claim is one that holds on all paths, and `Unknown` claims nothing, so doubt never leads to a finding.
Containers are mutable and have identity, as those that they stand for do. The rest is in `objects`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from vmapguard_lint.flow.context import NO_LEVELS, OUTSIDE, Context, Levels
from vmapguard_lint.flow.events import Escape, Spot, Step

if TYPE_CHECKING:
    from vmapguard_lint.flow.objects import Class, Instance

Shape = tuple[int | None, ...]


class Value:
    """The base of all abstract values."""


@dataclass(frozen=True)
class Const(Value):
    value: Any


@dataclass(frozen=True)
class Plain(Value):
    """A Python value that is no tensor and holds none."""

    kind: Literal["number", "text", "array", "other"]


@dataclass(frozen=True, eq=False)
class Slice(Value):
    span: slice | None
    """None unless its bounds are constants."""

    @classmethod
    def of(cls, bounds: list[Value]) -> Slice:
        known = [integer(bound) for bound in bounds]
        is_constant = all(n is not None or bound == NONE for n, bound in zip(known, bounds, strict=True))
        return cls(slice(*known) if is_constant and 0 not in known[2:] else None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Data(Value):
    """A value that is, or may be, a tensor."""

    maybe: Levels = NO_LEVELS
    """It is batched at no level but these."""
    escape: tuple[int, Escape] | None = None
    """What to report if it is used under fewer transforms than this."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Unknown(Data):
    """Anything at all."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Tensor(Data):
    levels: Levels = NO_LEVELS
    """It is surely batched at these, which are also in `maybe`."""
    opaque: bool = False
    """It may also be a pytree of such tensors: all that is known of an unknown argument that vmap maps."""
    shape: Shape | None = None
    """As the mapped function sees it."""
    boolean: bool | None = None
    origin: Step | None = None
    sources: frozenset[object] = frozenset()
    """The differentiating levels, and the leaves that require grad, on which it depends."""
    tape: tuple[Record, ...] = ()
    wrapped: bool = False
    """Whether grad or jvp has wrapped it, which hides from torch's Python layer that it is batched."""
    role: Literal["parameter", "buffer", "selection"] | None = None
    """A selection stands for those of a module's parameters or buffers that have passed a filter."""
    module: Instance | None = None
    """The one for whose parameters or buffers it stands."""
    factory: Factory | None = None
    fill: Const | None = None
    """The number in each element of a `linspace` whose ends are equal, as rates of dropout often are."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def detached(self) -> Tensor:
        return replace(self, sources=frozenset(), tape=())


@dataclass(frozen=True, eq=False)
class Record:
    """A differentiable call, kept until a backward pass reaches it."""

    inputs: tuple[Tensor, ...]
    replay: Callable[[Backward], None]


@dataclass(frozen=True)
class Backward:
    """A backward pass whose gradients are batched."""

    wanted: frozenset[object]
    """The sources with respect to which it differentiates."""
    no_grad: bool = False
    legacy_at: Spot | None = None
    """The call that asks for the legacy vmap, if that is what batches it."""
    is_plain: bool = True
    """False for a vectorized Hessian or forward mode, which run only some of a backward pass's ops."""


@dataclass(frozen=True)
class Factory:
    """The call that made a tensor from sizes alone, and the batched variables then in scope."""

    spot: Spot
    batched: tuple[tuple[str, Levels, bool], ...]
    """Each with its levels, and whether it is opaque."""


@dataclass(eq=False)
class Seq(Value):
    """Known leading items, then, unless `rest` is None, any number of others like `rest`."""

    kind: Literal["tuple", "list", "set", "iterator", "results"]
    items: list[Value]
    rest: Value | None = None
    born: Context = OUTSIDE
    cls: Class | None = None
    """The class of a named tuple."""

    @property
    def members(self) -> list[Value]:
        return self.items if self.rest is None else [*self.items, self.rest]


@dataclass(eq=False)
class Dict(Value):
    """Entries under constant keys, and, unless `rest` is None, any number of others like `rest`."""

    entries: dict[Hashable, Value]
    rest: Value | None = None
    born: Context = OUTSIDE

    @property
    def members(self) -> list[Value]:
        return [*self.entries.values(), *([] if self.rest is None else [self.rest])]


UNKNOWN = Unknown()  # Not batched: see Machine.unknown for a value that may be.
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)
NUMBER, TEXT, ARRAY, OTHER = Plain("number"), Plain("text"), Plain("array"), Plain("other")


def integer(value: Value) -> int | None:
    return value.value if isinstance(value, Const) and isinstance(value.value, int) else None


def text(value: Value) -> str | None:
    return value.value if isinstance(value, Const) and isinstance(value.value, str) else None


def flag(answer: bool | None) -> Value:
    return NUMBER if answer is None else Const(answer)


def any_of(answers: set[bool | None]) -> bool | None:
    """Whether any answer is true, where None is one that is not known."""
    return True if True in answers else None if None in answers else False


def is_batched(value: Value) -> bool:
    return isinstance(value, Tensor) and bool(value.levels)
