"""Scaled dot-product attention: the fused kernels run once, on a batch that takes in vmap's."""

from typing import Any

from torch import Tensor

from pytest_vmapguard.batching.call import Call, map_outputs, require
from pytest_vmapguard.batching.strategies import fold

_PER_SEQUENCE = ("grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp")


def attention(call: Call) -> Any:
    """The rule for the CPU kernel in both directions, and for the backward pass of the CUDA kernels."""
    # A dropout mask depends on a sequence's place in the batch.
    require(call["dropout_p"] == 0)
    names = [name for name in _PER_SEQUENCE if name in call.arguments]
    # Some CPU kernels do not check this, and would read another sample's keys.
    require(call.rank("query") == 4 and all(call.shape(name)[0] == call.shape("query")[0] for name in names))
    mask = "attn_mask" if "attn_mask" in call.arguments else "attn_bias"
    if call.arguments.get(mask) is not None and (mask in call.batched or call.rank(mask) != 2):
        call = call.replaced(**{mask: _for_each_sequence(call, mask)})
        names.append(mask)
    if mask == "attn_mask" and not call.batched.issuperset(("key", "value")):
        return _with_sequences_as_heads(call, names, mask)
    return fold(*names)(call)


def _for_each_sequence(call: Call, mask: str) -> Tensor:
    """The mask with 4 dims in a sample, of which the first no longer broadcasts."""
    require(call.rank(mask) in (2, 4))
    tensor: Tensor = call[mask] if call.rank(mask) == 4 else call[mask][..., None, None, :, :]
    return tensor.expand(*tensor.shape[:-4], call.shape("query")[0], -1, -1, -1)


def _with_sequences_as_heads(call: Call, names: list[str], mask: str) -> Any:
    """Folding would copy shared keys for each sample. The CPU kernel reads them in place this way."""
    sequences, heads = call.shape("query")[:2]
    changes = {}
    for name in names:
        tensor = call[name] if name in call.batched else call[name][None]
        if name == mask:
            tensor = tensor.expand(-1, -1, heads, -1, -1)
        merged = tensor.flatten(1, 2)
        changes[name] = merged.expand(call.size, *merged.shape[1:])
    return map_outputs(lambda output: output.unflatten(1, (sequences, -1)), call.run(**changes))
