"""A batching rule for `torch.cond`. torch's own takes the batch of any vmap for that of the innermost."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.dispatch import batch_rules
from pytest_vmapguard.dispatch.before_rules import Next
from pytest_vmapguard.dispatch.pytree import tree_map


def cond_op(*args: Any) -> Any:
    """What `torch.cond` calls once it has traced its branches, which return tuples."""
    return torch.ops.higher_order.cond(*args)


def batched_cond(_torchs: Next, vmap: Any, args: Sequence[Any], _kwargs: dict[str, Any]) -> Any:
    pred, true_fn, false_fn, operands = args
    level = vmap.level()
    pairs = [batch_rules.unwrap(x, level) if isinstance(x, Tensor) else (x, None) for x in (pred, *operands)]
    values, dims = zip(*pairs, strict=True)
    mapped = partial(torch.vmap, randomness=vmap.randomness())

    def both(pred: Tensor, *operands: Any) -> Any:
        return tree_map(
            partial(torch.where, pred.reshape(()).bool()), true_fn(*operands), false_fn(*operands)
        )

    with vmap.lower():
        if all(dim is None for dim in dims):
            return cond_op(*args)
        if dims[0] is not None:
            result = mapped(both, dims)(*values)
        else:
            result = cond_op(pred, mapped(true_fn, dims[1:]), mapped(false_fn, dims[1:]), values[1:])
    return tree_map(lambda output: batch_rules.wrap(output, 0, level), result)
