"""The plain tensors under the wrappers of all transforms, and running ops on them unnoticed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKeySet, _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from pytest_vmapguard.dispatch.arguments import concrete

_C: Any = torch._C


def _keys(*names: str) -> Any:
    return reduce(or_, (DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


_MODES = _keys("Python", "PythonTLSSnapshot")
_LAYERS = _keys("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchVmapMode")
_AUTOCAST = _C._dispatch_keyset_full_after(_C.DispatchKey.FuncTorchBatched) - (
    _C._dispatch_keyset_full_after(_C._dispatch_key_parse("Tracer")) | _keys("Tracer")
)
_PYTHON = _C.DispatchKey.Python

without_torch_function = torch._C.DisableTorchFunction


class Unreadable(Exception):
    """There are no plain values to look at. The message says why."""


class Batch(NamedTuple):
    """A plain tensor, and the level and dim of each vmap over it, from the outermost in."""

    tensor: Tensor
    dims: tuple[tuple[int, int], ...]

    def sample(self, index: Mapping[int, int]) -> Tensor:
        tensor = self.tensor
        for level, dim in self.dims:
            tensor = tensor.select(dim, index[level])
        return tensor

    def sizes(self) -> list[tuple[int, int]]:
        """The level and the batch size of each vmap."""
        shape = list(self.tensor.shape)
        return [(level, shape.pop(dim)) for level, dim in self.dims]


def unwrapped(tensor: Tensor) -> Batch:
    dims = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            dims.append((_functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor)))
        elif _functorch.is_functionaltensor(tensor):
            raise Unreadable("it ran under functionalize")
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_legacy_batchedtensor(tensor):
        raise Unreadable("it ran under the legacy vmap too")
    if tensor.is_meta or torch._is_functional_tensor(tensor) or _C._dispatch_keys(tensor).has(_PYTHON):
        raise Unreadable("its tensors are fake, meta or of a subclass with __torch_dispatch__")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unreadable("its tensors are sparse, nested or quantized")
    return Batch(tensor, tuple(reversed(dims)))


def layout_of(tensor: Tensor, roughly: bool) -> tuple[object, ...]:
    """All that a rule can tell of a tensor without reading it. Symbolic sizes cannot be hashed.

    `roughly` leaves out the strides, and tells of a size only whether it is 0, 1 or more.
    """
    dims = []
    while (level := _functorch.maybe_get_level(tensor)) != -1:
        dims.append((level, _functorch.maybe_get_bdim(tensor)))
        tensor = _functorch.get_unwrapped(tensor)
    shape = tensor.shape
    if roughly and all(type(size) is int for size in shape):
        return *[size if size < 2 else 2 for size in shape], tensor.dtype, tensor.is_cpu, *dims
    return shape, tensor.stride(), tensor.dtype, tensor.is_cpu, *dims


def batch_sizes() -> dict[int, int]:
    """Of the running vmaps, by level, from the outermost in."""
    return {
        layer.level(): concrete(_functorch.CVmapInterpreterPtr(layer).batchSize())
        for layer in _functorch.get_interpreter_stack() or ()
        if layer.key() == _functorch.TransformType.Vmap
    }


def require_untraced() -> None:
    if _C._get_tracing_state() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        raise Unreadable("it was being recorded by jit.trace or in a CUDA graph")


@contextmanager
def outside_all() -> Iterator[None]:
    """Run ops as if no transform, mode or autograd were on. Autocast stays, as it does for a loop."""
    with (
        without_torch_function(),
        temporarily_clear_interpreter_stack(),
        _C._ForceDispatchKeyGuard(
            _C._dispatch_tls_local_include_set() - _LAYERS - _MODES,
            # A transform switches off much else, such as what reads conjugate views and zero tensors.
            (_C._dispatch_tls_local_exclude_set() & _AUTOCAST) | _MODES,
        ),
        torch.no_grad(),
        torch.autograd.forward_ad._set_fwd_grad_enabled(False),
    ):
        yield


@contextmanager
def marking_unwritten_memory() -> Iterator[None]:
    """New tensors hold NaN, or the largest integer, until they are written."""
    mode = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    fills = _C._get_deterministic_fill_uninitialized_memory()
    # Not the public switch, which imports the compiler.
    _C._set_deterministic_algorithms(True, warn_only=True)
    _C._set_deterministic_fill_uninitialized_memory(True)
    try:
        yield
    finally:
        _C._set_deterministic_fill_uninitialized_memory(fills)
        _C._set_deterministic_algorithms(mode[0], warn_only=mode[1])


def memory_of(tensor: Tensor) -> Tensor:
    """The stretch of memory that the tensor views, as one row."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span if tensor.numel() else 0], [1])


def copy_with_strides(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A rule may be wrong for some strides only."""
    if tensor._is_zerotensor():  # Forward mode's zeros have no memory.
        return torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
    return memory_of(tensor).to(dtype or tensor.dtype, copy=True).as_strided(tensor.shape, tensor.stride())
