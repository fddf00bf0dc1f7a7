"""PReLU done well: plain tensor code does the broadcasting, and the custom op is only pointwise."""

import torch
from torch import Tensor

from pytest_vmapguard.batching import register_pointwise


@register_pointwise
@torch.library.custom_op("prelu_example::kernel", mutates_args=(), tags=(torch.Tag.pointwise,))
def prelu_kernel(x: Tensor, slope: Tensor) -> Tensor:
    """Stands for a C++ or Triton kernel. It knows nothing of channels."""
    return torch.where(x > 0, x, slope * x)


@prelu_kernel.register_fake
def _(x: Tensor, slope: Tensor) -> Tensor:
    return torch.empty_like(x * slope)


class _Differentiable(torch.autograd.Function):
    """Unlike `register_autograd`, this gives forward mode, and works under `torch.func.grad`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, slope):
        return prelu_kernel(x, slope)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, slope = ctx.saved_tensors
        return torch.where(x > 0, grad, slope * grad), torch.where(x > 0, 0, x * grad).sum_to_size(
            slope.shape
        )

    @staticmethod
    def jvp(ctx, x_tangent, slope_tangent):
        x, slope = ctx.saved_tensors
        return torch.where(x > 0, x_tangent, slope * x_tangent + slope_tangent * x)


def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`x` is (N, C, ...), and `weight` has a slope for each channel."""
    return _Differentiable.apply(x, weight.reshape(-1, *[1] * (x.ndim - 2)))
