"""What the interpreter knows of a value.

Every claim is one that holds on all paths, and `Unknown` claims nothing, so doubt never leads to a finding.
Containers, instances and classes are mutable and have identity, as the objects that they stand for do.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from vmapguard_lint.flow.context import NO_LEVELS, OUTSIDE, Context, Levels
from vmapguard_lint.flow.events import Escape, Spot, Step

if TYPE_CHECKING:
    import libcst as cst

    from vmapguard_lint.project import Module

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
    role: Literal["parameter", "buffer"] | None = None
    factory: Factory | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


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
    batched: tuple[tuple[str, Levels], ...]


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


@dataclass(eq=False)
class Scope:
    module: Module
    kind: Literal["module", "class", "function"]
    parent: Scope | None = None
    born: Context = OUTSIDE
    names: dict[str, Value] = field(default_factory=dict)
    declared: dict[str, Scope] = field(default_factory=dict)
    """Where the names of `global` and `nonlocal` statements live."""
    stars: list[Value] = field(default_factory=list)
    """The modules of `from ... import *`."""

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(frozen=True)
class External(Value):
    """Something outside the project, by its dotted name."""

    name: str


@dataclass(frozen=True)
class Namespace(Value):
    """A module of the project."""

    module: Module


@dataclass(eq=False)
class Function(Value):
    node: cst.FunctionDef | cst.Lambda
    name: str
    scope: Scope
    defaults: dict[str, Value]
    owner: Scope | None = None
    """The body of the class that defines it."""
    attributes: dict[str, Value] = field(default_factory=dict)
    was_called: bool = False


@dataclass(eq=False)
class Class(Value):
    name: str
    body: Scope
    bases: list[Value]
    fields: list[str] = field(default_factory=list)
    lineage: list[Value] = field(default_factory=list)
    is_dataclass: bool = False
    is_altered: bool = False
    """Whether code that cannot be seen, such as a decorator, has had its hands on it."""


@dataclass(eq=False)
class Instance(Value):
    cls: Class | External
    born: Context = OUTSIDE
    attributes: dict[str, Value] = field(default_factory=dict)
    constructor: Invocation | None = None
    """The arguments that its external class, or base class, was initialised with."""


@dataclass(frozen=True, eq=False)
class Descriptor(Value):
    kind: str  # staticmethod, classmethod or property
    function: Value


@dataclass(frozen=True, eq=False)
class Partial(Value):
    """A bound method, or a `functools.partial`."""

    function: Value
    bound: Invocation


@dataclass(frozen=True, eq=False)
class Manager(Value):
    """A context manager, by the fields of the context that it changes."""

    changes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Wrapped(Value):
    """A function under a decorator such as `torch.no_grad()`."""

    function: Value
    changes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Native(Value):
    """A callable that the interpreter itself implements."""

    run: Callable[[Invocation], Value]


@dataclass(frozen=True, eq=False)
class Super(Value):
    receiver: Value
    after: Scope


@dataclass(eq=False)
class Transformed(Value):
    """What vmap, grad and their like return."""

    entry: str
    function: Value
    options: Invocation
    is_declared: bool = False
    """A wrapper named in the config, whose checks of its arguments are not known."""
    was_called: bool = False


@dataclass(frozen=True, eq=False)
class Either(Value):
    """One of a few callables or objects, or None."""

    options: tuple[Value, ...]


@dataclass(eq=False)
class Lazy(Value):
    """An import or a definition, put off until its name is read, since that may mean parsing a file."""

    compute: Callable[[], Value] | None
    value: Value = field(default_factory=Unknown)

    def force(self) -> Value:
        compute, self.compute = self.compute, None  # A cycle finds the value unknown.
        if compute is not None:
            self.value = compute()
        return self.value


@dataclass(frozen=True, eq=False)
class Invocation:
    """A call's place and arguments."""

    spot: Spot
    positional: tuple[Value, ...] = ()
    keywords: dict[str, Value] = field(default_factory=dict)
    rest: Value | None = None
    """What any further positional arguments are like."""
    more_keywords: bool = False

    @property
    def is_complete(self) -> bool:
        return self.rest is None and not self.more_keywords

    @property
    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values(), *([] if self.rest is None else [self.rest])]

    def get(self, index: int | None, *names: str, default: Value | None = None) -> Value:
        """The argument at this position or under one of these names. It is unknown without a default."""
        if index is not None and index < len(self.positional):
            return self.positional[index]
        for name in names:
            if name in self.keywords:
                return self.keywords[name]
        if index is not None and self.rest is not None:
            return self.rest if default is None else UNKNOWN
        return UNKNOWN if default is None or self.more_keywords else default

    def given(self, *positional: Value) -> Invocation:
        """A call at the same place with these arguments alone."""
        return Invocation(self.spot, positional)

    def after(self, *leading: Value) -> Invocation:
        return Invocation(self.spot, leading + self.positional, self.keywords, self.rest, self.more_keywords)

    def without(self, count: int, *names: str) -> Invocation:
        """The same, less the first `count` arguments and these keywords."""
        keywords = {name: value for name, value in self.keywords.items() if name not in names}
        return Invocation(self.spot, self.positional[count:], keywords, self.rest, self.more_keywords)


UNKNOWN = Unknown()  # Not batched: see Machine.unknown for a value that may be.
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)
NUMBER, TEXT, ARRAY, OTHER = Plain("number"), Plain("text"), Plain("array"), Plain("other")


def force(value: Value) -> Value:
    return value.force() if isinstance(value, Lazy) else value


def integer(value: Value) -> int | None:
    return value.value if isinstance(value, Const) and isinstance(value.value, int) else None


def text(value: Value) -> str | None:
    return value.value if isinstance(value, Const) and isinstance(value.value, str) else None


def flag(answer: bool | None) -> Value:
    return NUMBER if answer is None else Const(answer)


def is_batched(value: Value) -> bool:
    return isinstance(value, Tensor) and bool(value.levels)
