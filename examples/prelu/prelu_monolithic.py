"""PReLU as one custom op. It passes a test against torch's PReLU, and has four faults."""

import torch
from torch import Tensor


def _by_channel(weight: Tensor, x: Tensor) -> Tensor:
    return weight.reshape(-1, *[1] * (x.ndim - 2))


@torch.library.custom_op("prelu_example::monolithic", mutates_args=(), tags=(torch.Tag.pointwise,))
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """Walks `x` in the order of memory, as a kernel that is handed a pointer would."""
    planes = x.as_strided((x.numel(),), (1,)).view(x.shape)
    return torch.where(planes > 0, planes, _by_channel(weight, x) * planes)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _backward(ctx, grad):
    x, weight = ctx.saved_tensors
    slope = _by_channel(weight, x)
    return torch.where(x > 0, grad, slope * grad), torch.where(x > 0, 0, x * grad).sum_to_size(
        slope.shape
    ).flatten()


prelu.register_autograd(_backward, setup_context=_save)
