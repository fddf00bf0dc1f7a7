"""What the interpreter saw happen to batched values. Rules read these and nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import libcst as cst

    from vmapguard_lint.project import Module


@dataclass(frozen=True)
class Spot:
    """A node in a file."""

    module: Module
    node: cst.CSTNode


@dataclass(frozen=True)
class Step:
    """A place on the way to an event, and what happens there: "vmap maps `loss`"."""

    spot: Spot
    text: str


@dataclass(frozen=True, kw_only=True)
class Event:
    spot: Spot
    chain: tuple[Step, ...] = ()
    """From the outermost transform through each call to the function that holds `spot`."""
    origin: Step | None = None
    """Where the batched value came from."""


@dataclass(frozen=True, kw_only=True)
class TruthTest(Event):
    """Python asks whether a batched value is true."""

    construct: str
    statement: cst.If | None = None
    """The `if` or `elif` whose test holds the value."""


@dataclass(frozen=True, kw_only=True)
class HostRead(Event):
    """The numbers in a batched tensor are read into Python."""

    reader: str


@dataclass(frozen=True, kw_only=True)
class DynamicShape(Event):
    """The shape of a result depends on the numbers in a batched tensor."""

    operation: str


@dataclass(frozen=True, kw_only=True)
class UnbatchedWrite(Event):
    """A value is written into a tensor that lacks one of its batch dimensions."""

    operation: str
    factory: Spot | None = None
    """The call, such as `torch.zeros(...)`, that made the target inside the mapped function."""
    batched_name: str | None = None
    """A variable that, at `factory`, holds a tensor with every batch dimension of the value."""


@dataclass(frozen=True, kw_only=True)
class OutArgument(Event):
    """A torch function gets batched values and `out=`."""

    operation: str


@dataclass(frozen=True, kw_only=True)
class OpProblem(Event):
    """The catalog knows of trouble with this call. `spot.node` is the call or the operator."""

    spelling: str
    """As in `torch.histc`, `torch.Tensor.clamp_` or `torch.nn.GRUCell`."""
    problem: Literal["fallback", "backward fallback", "unsupported"]
    ops: tuple[str, ...] = ()
    remedy: str | None = None
    legacy: bool = False
