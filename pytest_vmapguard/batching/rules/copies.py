"""Ops that only copy or fill."""

from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.batching.call import Call, require
from pytest_vmapguard.batching.strategies import decomposed
from pytest_vmapguard.dispatch import ops


def view_copy(call: Call) -> Any:
    """For `t_copy` and the like: the view of the same name, and a copy."""
    view = ops.find(call.op.name().replace("_copy", ""))
    assert view is not None
    return decomposed(view)(call).clone(memory_format=torch.contiguous_format)


def fill(call: Call) -> Tensor:
    require(call.rank("value") == 0)
    value = call.stacked("value")[(slice(None), *[None] * call.rank("self"))]
    require(value.dtype == call["self"].dtype or "value" not in call.batched)
    # Starting from `self` gives it the gradient of zeros that the op gives it.
    result = call.stacked("self").clone(memory_format=torch.contiguous_format)
    return result.copy_(value) if "value" in call.batched else result.fill_(call["value"])
