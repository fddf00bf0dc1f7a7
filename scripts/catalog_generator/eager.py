"""Runs a sample without any transform: whether it is a valid call, and what it gives."""

import contextlib
import warnings
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from catalog_generator.samples import BUFFERS, CALL, Sample, Slot, tensors_in, unpack
from catalog_generator.trials import is_inexact, map_tensors
from pytest_vmapguard.catalog.outcomes import Result


@dataclass(frozen=True)
class Baseline:
    result: Result
    pointwise: bool
    view: bool
    dynamic_shape: bool
    differentiable: tuple[Slot, ...]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Empty tensors take shortcuts that ordinary ones do not, and would hide what always happens."""
    return tensor.layout == torch.strided and tensor.numel() > 0


def is_usable(sample: Sample) -> bool:
    tensors = [tensor for operand in sample.operands.values() for tensor in tensors_in(operand)]
    if not all(map(is_ordinary, tensors)):
        return False
    try:
        result, _ = run(sample)
    except Exception:
        return False
    sizes = [tensor.numel() for tensor in tensors_in(result)]
    return result is not NotImplemented and (not sizes or any(sizes))


def baseline_of(sample: Sample) -> Baseline:
    tracer = _Tracer()
    result, args = run(sample, tracer=tracer)
    pointwise = bool(tracer.ops) and all(torch.Tag.pointwise in op.tags for op in tracer.ops)
    outputs, first = tensors_in(result), tensors_in(args[:1])
    view = bool(outputs and first) and all(torch._C._is_alias_of(output, first[0]) for output in outputs)
    slots = tuple(slot for slot in sample.tensor_slots() if slot != BUFFERS and _has_gradient(sample, slot))
    dynamic_shape = any(torch.Tag.dynamic_output_shape in op.tags for op in tracer.ops[:1])
    return Baseline(_kind_of(result), pointwise, view, dynamic_shape, slots)


def ops_of(sample: Sample) -> tuple[object, ...]:
    tracer = _Tracer()
    run(sample, tracer=tracer)
    return tuple(tracer.ops)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


@torch.ops.higher_order.cond.py_impl(_Tracer)
def _trace_cond(mode: _Tracer, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    with mode:
        return (true_fn if pred else false_fn)(*operands)


def run(
    sample: Sample, tracked: Container[Slot] = (), tracer: TorchDispatchMode | None = None
) -> tuple[Any, list[Any]]:
    """The result and the positional arguments. The `tracked` operands require a gradient."""
    operands = dict(sample.operands)
    for slot in sample.tensor_slots():
        operands[slot] = map_tensors(_tracked_copy if slot in tracked else torch.clone, operands[slot])
    args, kwargs = unpack(operands, CALL)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function = sample.prepare(operands)
        with tracer or contextlib.nullcontext():
            return function(*args, **kwargs), args


def _tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(is_inexact(tensor)).clone()


def _has_gradient(sample: Sample, slot: Slot) -> bool:
    try:
        result, _ = run(sample, tracked=[slot])
    except (RuntimeError, TypeError, ValueError):
        return False
    return any(tensor.requires_grad for tensor in tensors_in(result))


def _kind_of(result: Any) -> Result:
    if isinstance(result, torch.Tensor):
        return Result.BOOL_TENSOR if result.dtype == torch.bool else Result.TENSOR
    if tensors_in(result):
        return Result.TENSORS
    holds_tensors = isinstance(result, (torch.distributions.Distribution, Iterator))
    return Result.VARIES if holds_tensors else Result.PYTHON
