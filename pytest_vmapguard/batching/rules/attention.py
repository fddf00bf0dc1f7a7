"""Scaled dot-product attention: the fused kernels run once, on a batch that takes in vmap's."""

from typing import Any

from pytest_vmapguard.batching.call import Call, require
from pytest_vmapguard.batching.strategies import fold

_PER_SEQUENCE = ("grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp")


def attention(call: Call) -> Any:
    """The rule for the CPU kernel in both directions, and for the backward pass of the CUDA kernels."""
    # A dropout mask depends on a sequence's place in the batch.
    require(call["dropout_p"] == 0)
    names = [name for name in _PER_SEQUENCE if name in call.arguments]
    # Some CPU kernels do not check this, and would read another sample's keys.
    require(call.rank("query") == 4 and len({call.shape(name)[0] for name in names}) == 1)
    mask = "attn_mask" if "attn_mask" in call.arguments else "attn_bias"
    if call.arguments.get(mask) is not None and (mask in call.batched or call.rank(mask) != 2):
        require(call.rank(mask) in (2, 4))
        stacked = call.stacked(mask) if call.rank(mask) == 4 else call.stacked(mask)[:, None, None]
        call = call.with_batched(**{mask: stacked.expand(-1, call.shape("query")[0], -1, -1, -1)})
        names.append(mask)
    return fold(*names)(call)
