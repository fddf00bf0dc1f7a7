"""What the analyses of custom ops and of imports saw. The events of batched values are in `flow.events`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vmapguard_lint.flow.events import Event

if TYPE_CHECKING:
    import libcst as cst

    from vmapguard_lint.project.scopes import Application, Scope


@dataclass(frozen=True, kw_only=True)
class MissingTag(Event):
    """Every kernel of the op works element by element, and its declaration has no pointwise tag."""

    op: str
    declaration: Application


@dataclass(frozen=True, kw_only=True)
class WrongTag(Event):
    """The op is tagged pointwise, and a kernel makes a result from other elements than its own."""

    op: str
    operation: str


@dataclass(frozen=True, kw_only=True)
class SplitBase(Event):
    """In compiled code, two mutated arguments share memory that a `detach` hides from the compiler."""

    op: str
    base: str
    arguments: tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class KeptSnapshot(Event):
    """In compiled code, a clone of part of a tensor is used after the op has mutated that tensor."""

    op: str
    base: str
    snapshot: str


@dataclass(frozen=True, kw_only=True)
class OldVmap(Event):
    """Code imports or uses `functorch.vmap` or `torch._vmap_internals.vmap`."""

    spelling: str
    scope: Scope
    statement: cst.ImportFrom | None = None
