"""Variations on a sample. They put to the test what all the given samples happen to have in common."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from catalog_generator.samples import CALL, Sample, Slot
from pytest_vmapguard.catalog.facts import Signature


def tensors_for_numbers(sample: Sample) -> Iterator[tuple[Slot, Sample]]:
    """The sample with a tensor in place of one number, or of the first number of a list."""
    for slot, operand in sample.operands.items():
        if slot.part != CALL:
            continue
        if type(operand) in (int, float):
            yield slot, sample.with_operand(slot, torch.tensor(operand))
        elif isinstance(operand, (list, tuple)) and operand and type(operand[0]) is int:
            yield slot, sample.with_operand(slot, [torch.tensor(operand[0]), *operand[1:]])


def numbers_for_tensors(sample: Sample) -> Iterator[Sample]:
    """The sample with a number in place of one tensor, which may pick another overload."""
    for slot, operand in sample.operands.items():
        if slot.part == CALL and isinstance(operand, torch.Tensor) and len(sample.tensor_slots()) > 1:
            yield sample.with_operand(slot, 2.0 if operand.is_floating_point() else 2)


def one_option_changed(sample: Sample, signature: Signature) -> Iterator[Sample]:
    """The sample without one keyword, with one flag flipped, or with its dropout switched on or off."""
    for slot in sample.operands:
        if slot.part == CALL and isinstance(slot.key, str):
            yield replace(
                sample, operands={key: value for key, value in sample.operands.items() if key != slot}
            )
    for position, name in enumerate((*signature.positional, *signature.keywords)):
        slot = Slot(CALL, position if Slot(CALL, position) in sample.operands else name)
        value = sample.operands.get(slot, signature.defaults.get(name))
        if isinstance(value, bool):
            yield sample.with_operand(slot, not value)
        elif isinstance(value, float) and "dropout" in name:
            yield sample.with_operand(slot, 0.0 if value else 0.25)
