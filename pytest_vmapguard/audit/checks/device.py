"""`device`: the same inputs on the CPU and on another device."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pytest_vmapguard.audit.call import Results, Tensors, outline
from pytest_vmapguard.audit.derivatives import replaced
from pytest_vmapguard.audit.findings import Finding, Undecided, Verdict, brief
from pytest_vmapguard.audit.subject import Subject

_CPU = torch.device("cpu")
_NO_KERNEL = ("Could not run", "does not have a kernel", "no fake impl", "Cannot copy out of meta")
_REMEDY = "Make the kernels agree. Broadcast and check the inputs once, in a composite op that calls them."


def check_device(subject: Subject, device: torch.device | None) -> Iterator[Verdict]:
    if device is None:
        yield Undecided("device", "CUDA is not available")
        return
    for place in (_CPU, device):
        outcome = _outcome(subject, subject.sample, place)
        if isinstance(outcome, Exception) and any(words in str(outcome) for words in _NO_KERNEL):
            yield Undecided("device", f"the op has no kernel for {place.type}")
            return
    has_values = subject.is_repeatable and device.type != "meta"
    for inputs in (*subject.samples[:3], *_broadcasting(subject.sample)):
        if difference := _difference(subject, inputs, device, has_values):
            shapes = ", ".join(
                f"{slot.name}: {outline(t)}" for slot, t in zip(subject.call.slots, inputs, strict=True)
            )
            yield Finding("device", f"for {shapes}, {difference}", _REMEDY)
            return
    if not has_values:
        reason = "meta tensors have no values" if subject.is_repeatable else subject.why_unrepeatable
        yield Undecided("device", f"{reason}: only shapes, dtypes and broadcasting were compared")


def _difference(subject: Subject, inputs: Tensors, device: torch.device, has_values: bool) -> str | None:
    expected, actual = (_outcome(subject, inputs, place) for place in (_CPU, device))
    if isinstance(expected, Exception):
        # A fake kernel need not check its inputs.
        agree = isinstance(actual, Exception) or device.type == "meta"
        return None if agree else f"{device.type} gives a result, but cpu raises {brief(expected)}"
    if isinstance(actual, Exception):
        return f"cpu gives a result, but {device.type} raises {brief(actual)}"
    comparison = replace(subject.comparison, values=has_values)
    difference = comparison.difference(
        actual, expected, lambda nudged: _run_on(subject, nudged, _CPU), inputs
    )
    return difference and f"{device.type} differs from cpu: {difference}"


def _broadcasting(sample: Tensors) -> Iterator[Tensors]:
    """The sample with one tensor at a time cut down to a shape that broadcasts to its own."""
    if len(sample) < 2:
        return
    for index, tensor in enumerate(sample):
        if tensor.ndim and tensor.numel():
            smaller = (tensor[:1], tensor[..., :1], tensor[0], tensor.flatten()[0])
            for cut in {each.shape: each for each in smaller if each.shape != tensor.shape}.values():
                yield replaced(sample, [index], [cut])


def _outcome(subject: Subject, inputs: Tensors, device: torch.device) -> Results | Exception:
    try:
        return _run_on(subject, inputs, device)
    except Exception as error:
        return error


def _run_on(subject: Subject, inputs: Tensors, device: torch.device) -> Results:
    def on_device(*args: object, **kwargs: object) -> object:
        def moved(value: object) -> object:
            return device if isinstance(value, torch.device) else value

        return subject.call.fn(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

    room = max((tensor.numel() for tensor in subject.sample), default=0)
    return subject.call.through(on_device).run(
        tuple(_with_room(t, room, device) for t in inputs), subject.declared
    )


def _with_room(tensor: Tensor, room: int, device: torch.device) -> Tensor:
    """A copy with memory behind it, since a kernel that does not broadcast reads past a smaller input."""
    memory = torch.zeros(room, dtype=tensor.dtype, device=device)
    return memory[: tensor.numel()].view(tensor.shape).copy_(tensor)
