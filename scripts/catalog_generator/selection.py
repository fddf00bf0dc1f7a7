"""Chooses the samples of a spelling: the most varied of those offered, and variations on them."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy
import torch

from catalog_generator import eager, trials, variations
from catalog_generator.samples import CALL, CONSTRUCTOR, Sample, Slot, Source
from catalog_generator.signatures import signatures_of, with_keywords
from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.facts import Facts, Signature, facts_of
from pytest_vmapguard.catalog.outcomes import Cause, Stack

MOST_SAMPLES = 20  # Of one source.
THOROUGH_SAMPLES = 2


@dataclass(frozen=True)
class Subject:
    """A valid sample, and what it does without a transform."""

    sample: Sample
    baseline: eager.Baseline
    thorough: bool
    """Whether it meets every choice of operands even if the spelling has shown no effect so far."""


class Selection:
    def __init__(self, name: str, sources: Iterable[Source]) -> None:
        offered = [usable_samples(source) for source in sources]
        slots = {slot for samples in offered for sample in samples for slot in sample.operands}
        call, constructor = signatures_of(name)
        self._signature = with_keywords(call, [slot.key for slot in slots if slot.part == CALL])
        self.constructor = with_keywords(
            constructor, [slot.key for slot in slots if slot.part == CONSTRUCTOR]
        )
        self._is_read_on_host: dict[str, bool] = {}
        self.subjects = [subject for samples in offered for subject in self._choose(samples)]

    def facts(self, call: Call) -> Facts:
        return facts_of(call, self._signature, self.constructor)

    def signature(self) -> Signature:
        samples = [subject.sample for subject in self.subjects]
        takes_tensor = {self._parameter(sample, slot) for sample in samples for slot in sample.tensor_slots()}
        numbers = {name for name, is_read in self._is_read_on_host.items() if is_read} - takes_tensor
        return replace(self._signature, numbers=tuple(sorted(numbers)))

    def _choose(self, offered: list[Sample]) -> list[Subject]:
        samples = self._most_varied(offered)
        overloads = [other for sample in samples for other in self._other_overloads(sample)]
        one_of_each = {sample.tensor_slots(): sample for sample in reversed(overloads)}
        changed = [
            new for sample in samples[:1] for new in variations.one_option_changed(sample, self._signature)
        ]
        chosen = [*samples, *one_of_each.values(), *filter(eager.is_usable, changed)]
        return [
            Subject(sample, eager.baseline_of(sample), thorough=index < THOROUGH_SAMPLES)
            for index, sample in enumerate(chosen)
        ]

    def _most_varied(self, samples: list[Sample]) -> list[Sample]:
        """Takes in turn the sample whose facts are rarest among those taken."""
        remaining = {
            index: list(self.facts(sample.describe()).items()) for index, sample in enumerate(samples)
        }
        seen: Counter[tuple[str, str]] = Counter()
        chosen = []
        while remaining and len(chosen) < MOST_SAMPLES:
            index = max(
                remaining, key=lambda i: sum(4 ** (MOST_SAMPLES - seen[fact]) for fact in remaining[i])
            )
            seen.update(remaining.pop(index))
            chosen.append(samples[index])
        return chosen

    def _other_overloads(self, sample: Sample) -> Iterator[Sample]:
        """Swaps tensors and numbers, and notes the parameters for which a tensor is only read as a number."""
        yield from filter(eager.is_usable, variations.numbers_for_tensors(sample))
        for slot, swapped in variations.tensors_for_numbers(sample):
            name = self._parameter(swapped, slot)
            if self._is_read_on_host.get(name) or not eager.is_usable(swapped):
                continue
            record = trials.run(trials.Trial(swapped, Stack.VMAP, (slot,), randomness="different"))
            if record is None:
                continue
            if any(effect.cause in (Cause.ITEM, Cause.CONTROL_FLOW) for effect in record.effects):
                self._is_read_on_host.setdefault(name, True)
            else:
                self._is_read_on_host[name] = False
                yield swapped

    def _parameter(self, sample: Sample, slot: Slot) -> str:
        bound = self._signature.bind(sample.describe(batched=[slot]))
        return next((name for name, argument in bound.items() if argument.batched), "")


def usable_samples(source: Source) -> list[Sample]:
    for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
        set_seed(0)
    samples = list(filter(eager.is_usable, list(source())))
    # A first operand of no dimensions takes shortcuts, so it is used only where there is no other.
    ordinary = [
        sample for sample in samples if getattr(sample.operands.get(Slot(CALL, 0)), "ndim", None) != 0
    ]
    return ordinary or samples
