"""Chooses the samples and trials of a spelling, runs them, and sums them up."""

import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy
import torch

from catalog_generator import eager
from catalog_generator.learning import Observation, learn
from catalog_generator.samples import CALL, Sample, Slot, with_numbers_for_tensors, with_tensors_for_numbers
from catalog_generator.signatures import signatures_of
from catalog_generator.torch_samples import Source
from catalog_generator.trials import OddSample, Trial, effects_of
from pytest_vmapguard.catalog.facts import CONSTRUCTOR, Facts, Signature, facts_of
from pytest_vmapguard.catalog.outcomes import Cause, Result, Stack
from pytest_vmapguard.catalog.spellings import Effect, Spelling

MOST_SAMPLES = 24
"""Of one source."""
THOROUGH_SAMPLES = 2
"""So many samples of a source meet every choice of operands, the rest only if these show any effect."""


@dataclass(frozen=True)
class Subject:
    """A valid sample, and what it does without a transform."""

    sample: Sample
    baseline: eager.Baseline
    thorough: bool


class Survey:
    def __init__(self, name: str, sources: Iterable[Source], seed: int = 0) -> None:
        self.name = name
        self.signatures = signatures_of(name)
        self._reads_on_host: dict[str, bool] = {}
        self.subjects = [subject for source in sources for subject in self._subjects(source, seed)]

    def spelling(self) -> Spelling | None:
        if not self.subjects:
            return None
        observed = {stack: self.observe(stack) for stack in Stack}
        _name_control_flow(observed)
        effects = {stack: learn(observations) for stack, observations in observed.items() if observations}
        conditions = [case.condition or {} for cases in effects.values() for case in cases]
        facts = [fact for condition in conditions for fact in condition if "." in fact]
        numbers = self._numbers()
        signature = replace(self.signatures[0], numbers=numbers) if facts or numbers else Signature()
        constructor = (
            self.signatures[1] if any(fact.startswith(CONSTRUCTOR) for fact in facts) else Signature()
        )
        baselines = [subject.baseline for subject in self.subjects]
        return Spelling(
            self.name,
            _common_result({baseline.result for baseline in baselines}),
            effects,
            signature,
            constructor,
            pointwise=all(baseline.pointwise for baseline in baselines),
            view=all(baseline.view for baseline in baselines),
            differentiable=any(baseline.differentiable for baseline in baselines),
        )

    def observe(self, stack: Stack) -> list[Observation]:
        first, later = [], []
        for subject in self.subjects:
            whole, *partial = _trials(subject, stack)
            first.append(whole)
            (first if subject.thorough else later).extend(partial)
        observations = list(self._run(first))
        if any(observation.effects for observation in observations):
            observations += self._run(later)
        causes = {effect.cause for observation in observations for effect in observation.effects}
        if Cause.RANDOMNESS in causes and stack is not Stack.LEGACY:
            observations += self._run(_other_randomness(first + later))
        return observations

    def _run(self, trials: Iterable[Trial]) -> Iterator[Observation]:
        for trial in trials:
            torch.manual_seed(0)
            call = trial.sample.describe(trial.batched, trial.differentiated)
            call = replace(call, randomness=trial.randomness)
            with contextlib.suppress(OddSample):
                yield Observation(call, facts_of(call, *self.signatures), effects_of(trial), id(trial.sample))

    def _subjects(self, source: Source, seed: int) -> list[Subject]:
        for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
            set_seed(seed)
        samples = _without_scalar_inputs([sample for sample in source() if eager.is_usable(sample)])
        samples = self._most_varied(samples, MOST_SAMPLES)
        swapped = [new for sample in samples for new in self._other_overloads(sample)]
        one_of_each = {sample.tensor_slots(): sample for sample in reversed(swapped)}
        return [
            Subject(sample, eager.baseline_of(sample), thorough=index < THOROUGH_SAMPLES)
            for index, sample in enumerate([*samples, *one_of_each.values()])
        ]

    def _other_overloads(self, sample: Sample) -> Iterator[Sample]:
        """Swaps tensors and numbers, and notes the parameters for which a tensor is only read as a number."""
        yield from filter(eager.is_usable, with_numbers_for_tensors(sample))
        for slot, swapped in with_tensors_for_numbers(sample):
            name = self._parameter(swapped, slot)
            if self._reads_on_host.get(name) or not eager.is_usable(swapped):
                continue
            for observation in self._run([Trial(swapped, Stack.VMAP, (slot,), randomness="different")]):
                causes = {effect.cause for effect in observation.effects}
                if causes & {Cause.ITEM, Cause.CONTROL_FLOW}:
                    self._reads_on_host.setdefault(name, True)
                else:
                    self._reads_on_host[name] = False
                    yield swapped

    def _numbers(self) -> tuple[str, ...]:
        samples = [subject.sample for subject in self.subjects]
        takes_tensor = {self._parameter(sample, slot) for sample in samples for slot in sample.tensor_slots()}
        return tuple(
            sorted(name for name, read in self._reads_on_host.items() if read and name not in takes_tensor)
        )

    def _parameter(self, sample: Sample, slot: Slot) -> str:
        bound = self.signatures[0].bind(sample.describe(batched=[slot]))
        return next((name for name, argument in bound.items() if argument.batched), "")

    def _most_varied(self, samples: list[Sample], most: int) -> list[Sample]:
        """Takes in turn the sample whose facts are rarest among those taken."""
        remaining = {index: self._facts(sample).items() for index, sample in enumerate(samples)}
        seen: Counter[tuple[str, str]] = Counter()
        chosen = []
        while remaining and len(chosen) < most:
            index = max(remaining, key=lambda i: sum(4.0 ** -seen[fact] for fact in remaining[i]))
            seen.update(list(remaining.pop(index)))
            chosen.append(samples[index])
        return chosen

    def _facts(self, sample: Sample) -> Facts:
        return facts_of(sample.describe(), *self.signatures)


def _without_scalar_inputs(samples: list[Sample]) -> list[Sample]:
    """A first operand of no dimensions takes shortcuts too, so it is used only where there is no other."""
    ordinary = [s for s in samples if getattr(s.operands.get(Slot(CALL, 0)), "ndim", None) != 0]
    return ordinary or samples


def _trials(subject: Subject, stack: Stack) -> list[Trial]:
    """The trials of a sample, starting with the one in which every operand takes part."""
    sample, differentiable = subject.sample, subject.baseline.differentiable
    tensors = sample.tensor_slots()
    if stack in (Stack.VMAP, Stack.LEGACY):
        return [Trial(sample, stack, batched) for batched in _subsets(tensors)]
    if stack is Stack.VMAP_GRAD:
        trials = [Trial(sample, stack, batched, differentiable) for batched in _subsets(tensors)]
        fewer = [*_subsets(differentiable)[1:], ()] if differentiable else []
        return trials + [Trial(sample, stack, tensors, some) for some in fewer]
    return [Trial(sample, stack, (), some) for some in _subsets(differentiable)]


def _subsets(slots: Sequence[Slot]) -> list[tuple[Slot, ...]]:
    """All of them, all but one, and each alone."""
    sizes = sorted({len(slots), len(slots) - 1, 1} - {0, -1}, reverse=True)
    return [subset for size in sizes for subset in itertools.combinations(slots, size)] or [()]


def _other_randomness(trials: list[Trial]) -> Iterator[Trial]:
    """Random ops are refused even where no operand is batched, and each setting refuses others."""
    one_a_sample = {id(trial.sample): trial for trial in reversed(trials)}.values()
    idle = [replace(t, batched=(), differentiated=()) for t in one_a_sample if t.batched or t.differentiated]
    yield from idle
    for randomness in ("same", "different"):
        yield from (replace(trial, randomness=randomness) for trial in trials + idle)


def _name_control_flow(observed: dict[Stack, list[Observation]]) -> None:
    """Under grad, torch has one message for `.item()` and for `if`. Plain vmap tells which it is."""
    causes = {effect.cause for observation in observed[Stack.VMAP] for effect in observation.effects}
    if Cause.CONTROL_FLOW in causes and Cause.ITEM not in causes:
        renamed = {Effect(Cause.ITEM, None): Effect(Cause.CONTROL_FLOW, None)}
        observed[Stack.VMAP_GRAD] = [
            replace(o, effects=frozenset(renamed.get(effect, effect) for effect in o.effects))
            for o in observed[Stack.VMAP_GRAD]
        ]


def _common_result(results: set[Result]) -> Result:
    if results == {Result.TENSOR, Result.BOOL_TENSOR}:
        return Result.TENSOR
    return results.pop() if len(results) == 1 else Result.VARIES
