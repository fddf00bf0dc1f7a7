"""Tells a difference from rounding."""

import math

import torch

from tests.batching.fuzz.forms import ALL_DERIVATIVES, is_inexact
from tests.batching.fuzz.mutations import another_dtype
from tests.batching.harness import loop

_ULPS = 8
_NUDGES = 6


def _numbers(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if not tensor.is_complex():
        return tensor.double()
    # What one part is, where the other is not finite, depends on the kernel's path.
    parts = torch.view_as_real(tensor.to(torch.complex128))
    return parts.masked_fill(~parts.isfinite().all(-1, keepdim=True), torch.nan)


def _distance(got, wanted):
    """Zero where both are the same NaN or infinity, and infinite where only one is."""
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return (got - wanted).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def difference(ours, theirs, allowance):
    """How a tensor differs from the loop's by more than rounding and the allowance, or None."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
    if ours.dtype != torch.complex32 and torch.equal(ours, theirs):
        return None
    if is_inexact(ours):
        info, is_complex, ours, theirs = (
            torch.finfo(ours.dtype),
            ours.is_complex(),
            *map(_numbers, (ours, theirs)),
        )
        size = theirs.abs().nan_to_num(0, 0)
        size = size.amax(-1, keepdim=True) if is_complex else size
        allowed = _ULPS * info.eps * (size + info.tiny) + allowance
        wrong = _distance(ours, theirs) > allowed
    else:
        wrong = ours != theirs
    return (
        f"has {ours[wrong][0].item():.9g}, but the loop {theirs[wrong][0].item():.9g}"
        if wrong.any()
        else None
    )


def noise(case, wanted, run_loop, nudge):
    """How far each number of the loop's own result moves when nothing that matters changes.

    The loop is run again on other strides, which take other paths through a kernel. With `nudge`, it also
    gets inputs that are off in their last digits, and float64. That shows what a sum in another order can do.
    """
    results = wanted.outputs + wanted.arguments
    allowances = [torch.zeros_like(_numbers(each)) for each in results]
    reruns = [run_loop(list(map(_with_gaps, case.tensors))), run_loop(list(map(dense, case.tensors)))]
    if nudge:
        reruns += [run_loop([_nudged(each) for each in case.fresh_tensors()]) for _ in range(_NUDGES)]
        reruns.append(run_loop(list(map(_widened, case.tensors))))
    if not case.in_place:
        reruns.append(run_loop(None, loop_over_dense_samples))
    for again in reruns:
        for at, (ours, theirs) in enumerate(zip(again.outputs + again.arguments, results, strict=False)):
            if ours.shape == theirs.shape and (at < len(wanted.outputs) or nudge):
                moved = _distance(_numbers(ours), _numbers(theirs))
                if ours.dtype != theirs.dtype:  # That a wider dtype does not overflow is no allowed_by.
                    moved = moved.nan_to_num(posinf=0)
                allowances[at] = allowances[at].maximum(_ULPS * moved)
    if nudge:
        dtypes = [each.dtype for each in results if is_inexact(each)]
        if another_dtype in case.mutations:  # Integers may be turned to float32 on the way.
            dtypes.append(torch.float32)
        coarsest = max((torch.finfo(each).eps for each in dtypes), default=0)
        # Integer inputs cannot be nudged, so they count with the range of a byte.
        coarsest = coarsest if coarsest > 1e-6 else _ULPS * coarsest
        for allowance, result in zip(allowances, results, strict=True):
            if is_inexact(result) and result.numel():
                largest = _numbers(result).abs().nan_to_num(0, 0).max().clamp_min(1 if case.varied else 256)
                allowance += (1 + math.prod(case.sizes) ** 0.5) * coarsest * largest + allowance.nan_to_num(
                    0, 0
                ).mean()
    if case.form in ALL_DERIVATIVES:  # Where the loop has no finite derivative, there is none to match.
        for allowance, result in zip(allowances[1:], results[1:], strict=True):
            allowance.masked_fill_(~_numbers(result).isfinite(), torch.inf)
    if case.in_place and not nudge:  # The target's memory, where it was judged already as the output.
        allowances[len(wanted.outputs)] += allowances[0].max()
    return allowances


def dense(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


def loop_over_dense_samples(function, in_dims=0):
    return loop(lambda *sample: function(*map(dense, sample)), in_dims)


def _widened(tensor):
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float64) if is_inexact(tensor) else tensor.dtype, copy=True
    )


def _with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def _nudged(tensor):
    if is_inexact(tensor):
        memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
        memory *= 1 + torch.finfo(tensor.dtype).eps * torch.randint_like(memory.real, -2, 3)
    return tensor
