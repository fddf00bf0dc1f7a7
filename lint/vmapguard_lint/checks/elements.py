"""How the elements of a value relate to those of a kernel's inputs, and what torch's functions do to that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.events import Spot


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


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These keep each element in its place, although torch does not tag them, or the ops behind them, pointwise.
COPIES = _words("""
    bfloat16 bool byte clone contiguous cpu cuda detach double float half int long short to type type_as
    empty_like full_like ones_like zeros_like copy_ fill_ zero_ numpy from_numpy
""")
_UNTAGGED = _words("""
    complex floor_divide hardswish isclose logsigmoid polar softsign tanhshrink
""")
_MIXING = _words("""
    all amax amin aminmax any argmax argmin argsort count_nonzero logsumexp max mean median min mode nanmean
    nanmedian nansum norm prod quantile std std_mean sum var var_mean kthvalue dist trace histc bincount
    cummax cummin cumprod cumsum logcumsumexp diff gradient sort msort topk unique nonzero tril triu
    softmax log_softmax softmin normalize glu batch_norm group_norm instance_norm layer_norm rms_norm
    addmm baddbmm bmm cdist cosine_similarity cross dot inner inverse linear matmul mm mv outer kron
    tensordot scaled_dot_product_attention interpolate embedding trapezoid trapz cumulative_trapezoid
    cov corrcoef det logdet renorm unique_consecutive scatter scatter_add scatter_reduce index_add
    stft istft grid_sample local_response_norm pairwise_distance cross_entropy nll_loss convolve
""")
_MIXING_FAMILIES = ("torch.fft.", "torch.linalg.", "torch.nn.functional.conv", "torch.conv")
_MOVING = _words("""
    T mT t transpose permute movedim swapaxes swapdims flatten ravel flip fliplr flipud roll rot90 narrow
    select gather index_select take take_along_dim masked_select diagonal diag pad pixel_shuffle view reshape
    chunk split unbind
""")
_GROWING = _words("cat concat hstack vstack stack unsqueeze repeat repeat_interleave tile unfold diag_embed")
_STILL_MIXED = _words("view_as reshape_as squeeze expand expand_as item")
_POSITIONS = _words("arange linspace logspace eye")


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
    if plain in _MIXING or spelling.startswith(_MIXING_FAMILIES) or "pool" in name:
        # A dimension or a shape that is computed does not make the operation less evident.
        return mixed([each for each in tensors if each.inputs] if tensors[:1] != [UNKNOWN] else [], spot)
    if plain in _MOVING or plain in _GROWING:
        return moved(first, spot, Kind.GROWN if plain in _GROWING else Kind.MOVED)
    if name in _STILL_MIXED:
        return operands[0] if first and operands[0].kind is Kind.MIXED and operands[0].inputs else UNKNOWN
    if name in _POSITIONS:
        return Elements(Kind.MIXED, cause=spot)
    if name in ("to", "type", "type_as"):
        return combined(first)
    if name in COPIES or plain in _UNTAGGED or _is_tagged(spelling, plain, len(operands), catalog):
        return combined(operands)
    return UNKNOWN


def _is_tagged(spelling: str, plain: str, operand_count: int, catalog: Catalog) -> bool:
    if plain in ("equal", "rrelu") or (plain == "where" and operand_count < 3):
        return False
    known = catalog.spelling(spelling)
    if known and known.pointwise:
        return True
    return any("pointwise" in op.tags for op in catalog.overloads(f"aten::{plain}"))
