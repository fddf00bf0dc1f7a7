"""Correct Triton kernels. Only tests that have a GPU import this."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(target + offsets, tl.load(source + offsets, mask=inside) * 2, mask=inside)


@torch.library.triton_op("audited_triton::double_it", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    result = torch.empty_like(x)
    torch.library.wrap_triton(_double)[(triton.cdiv(x.numel(), 128),)](x, result, x.numel(), BLOCK=128)
    return result


double.register_vmap(lambda info, dims, x: (double(x), dims[0]))


@triton.jit
def _product(left, right, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(target + offsets, tl.dot(tl.load(left + offsets), tl.load(right + offsets)))


def product(x, y):
    """In TF32, which is the default of `tl.dot`."""
    assert x.shape == y.shape == (32, 32)
    result = x.new_empty(32, 32)
    _product[(1,)](x.contiguous(), y.contiguous(), result, SIZE=32)
    return result
