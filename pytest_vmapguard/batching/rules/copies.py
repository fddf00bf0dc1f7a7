"""Ops that only copy or fill."""

from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.batching.call import Call, require
from pytest_vmapguard.batching.strategies import decomposed
from pytest_vmapguard.dispatch import ops
from pytest_vmapguard.dispatch.batch_rules import is_differentiated


def view_copy(call: Call) -> Any:
    """For `t_copy` and the like: the view of the same name, and a copy."""
    view = ops.find(call.op.name().replace("_copy", ""))
    assert view is not None
    return decomposed(view)(call).clone(memory_format=torch.contiguous_format)


def fill(call: Call) -> Tensor:
    require(call.rank("value") == 0)
    value = call.stacked("value")[(slice(None), *[None] * call.rank("self"))]
    is_number = "value" not in call.batched and not is_differentiated({"value": value})
    require(value.dtype == call["self"].dtype or is_number)
    # Starting from `self` gives it the gradient of zeros that the op gives it.
    result = call.stacked("self").clone(memory_format=torch.contiguous_format)
    return result.copy_(value) if "value" in call.batched else result.fill_(call["value"])


def block_diag(call: Call) -> Tensor:
    """Pad each block to the full width, and join them."""
    blocks = [call.at_rank(name, 2) for name in call.tensors()]
    width, left, rows = sum(block.shape[2] for block in blocks), 0, []
    for block in blocks:
        rows.append(torch.nn.functional.pad(block, (left, width - left - block.shape[2])))
        left += block.shape[2]
    return torch.cat(rows, 1)
