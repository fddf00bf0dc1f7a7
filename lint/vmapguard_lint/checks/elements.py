"""How the elements of a value relate to those of a kernel's inputs, and what torch's functions do to that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.events import Spot
from vmapguard_lint.tables import op_groups


class Kind(IntEnum):
    """Of two operands of an elementwise operation, the result has the higher kind."""

    CONSTANT = 0
    """A number, a flag or a dtype."""
    ALIGNED = 1
    """Each element comes from the inputs' elements at the same place."""
    UNKNOWN = 2
    MOVED = 3
    """The elements lie elsewhere. A second move may bring them back."""
    MIXED = 4
    """An element depends on other elements, or on its own position."""
    GROWN = 5
    """It has a new dimension. A reduction may take that away again."""


@dataclass(frozen=True)
class Elements:
    kind: Kind
    inputs: frozenset[str] = frozenset()
    cause: Spot | None = None
    """From `MOVED` on, the expression that is to blame."""
    is_mask: bool = False
    """Whether it is a comparison, or made of some with `&`, `|` and `~`."""


CONSTANT = Elements(Kind.CONSTANT)
UNKNOWN = Elements(Kind.UNKNOWN)


_MIXING_FAMILIES = ("torch.fft.", "torch.linalg.", "torch.nn.functional.conv", "torch.conv")


def combined(operands: Sequence[Elements]) -> Elements:
    """The result of an elementwise operation, and also the value after branches that end with these."""
    highest = max(operands, key=lambda operand: operand.kind, default=CONSTANT)
    inputs = frozenset().union(*(operand.inputs for operand in operands))
    return replace(highest, inputs=inputs, is_mask=False)


def mixed(operands: Sequence[Elements], spot: Spot) -> Elements:
    together = combined(operands)
    if not together.inputs or together.kind in (Kind.UNKNOWN, Kind.GROWN):
        return UNKNOWN
    return replace(together, kind=Kind.MIXED, cause=together.cause if together.kind is Kind.MIXED else spot)


def moved(operands: Sequence[Elements], spot: Spot, kind: Kind = Kind.MOVED) -> Elements:
    together = combined(operands)
    if together.kind is Kind.ALIGNED:
        return replace(together, kind=kind, cause=spot)
    if together.kind is Kind.MIXED:
        # `arange(3).view(-1, 1)` may be a constant on a dimension of its own.
        return together if together.inputs else UNKNOWN
    return UNKNOWN


def attribute(owner: Elements, name: str, spot: Spot) -> Elements:
    if name in ("T", "mT"):
        return moved([owner], spot)
    if name in ("real", "imag"):
        return owner
    keeps = owner == CONSTANT or (owner.kind is Kind.MIXED and name in ("values", "indices"))
    return owner if keeps else UNKNOWN


def applied(spelling: str, operands: Sequence[Elements], spot: Spot, catalog: Catalog) -> Elements:
    """The result of a function such as `torch.sin` or `torch.Tensor.sum`."""
    name = spelling.rpartition(".")[2]
    plain = name.removesuffix("_")
    tensors = [operand for operand in operands if operand.kind is not Kind.CONSTANT]
    first = operands[:1]
    if plain in ("max", "min") and len(tensors) > 1:
        return combined(operands)
    if plain in op_groups.MIXING or spelling.startswith(_MIXING_FAMILIES) or "pool" in name:
        # A dimension or a shape that is computed does not make the operation less evident.
        return mixed([each for each in tensors if each.inputs] if tensors[:1] != [UNKNOWN] else [], spot)
    if plain in op_groups.MOVING or plain in op_groups.GROWING:
        return moved(first, spot, Kind.GROWN if plain in op_groups.GROWING else Kind.MOVED)
    if name in op_groups.STILL_MIXED:
        return operands[0] if first and operands[0].kind is Kind.MIXED and operands[0].inputs else UNKNOWN
    if name in op_groups.POSITIONS:
        return Elements(Kind.MIXED, cause=spot)
    if name in ("to", "type", "type_as"):
        return combined(first)
    if (
        name in op_groups.COPIES
        or plain in op_groups.UNTAGGED_POINTWISE
        or _is_tagged(spelling, plain, len(operands), catalog)
    ):
        return combined(operands)
    return UNKNOWN


def _is_tagged(spelling: str, plain: str, operand_count: int, catalog: Catalog) -> bool:
    if plain in ("equal", "rrelu") or (plain == "where" and operand_count < 3):
        return False
    known = catalog.spelling(spelling)
    if known and known.pointwise:
        return True
    return any("pointwise" in op.tags for op in catalog.overloads(f"aten::{plain}"))
