"""Runs the trials of a spelling, and sums them up."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from catalog_generator import trials
from catalog_generator.explaining import Observation
from catalog_generator.learning import learn
from catalog_generator.selection import Selection, Subject
from catalog_generator.trials import Trial, subsets
from pytest_vmapguard.catalog.facts import CONSTRUCTOR, Signature
from pytest_vmapguard.catalog.outcomes import Cause, Result, Stack
from pytest_vmapguard.catalog.spellings import Effect, Spelling

MOST_FURTHER_TRIALS = 120


def survey(name: str, selection: Selection) -> Spelling | None:
    """None if no sample is a valid call of the spelling."""
    baselines = [subject.baseline for subject in selection.subjects]
    if not baselines:
        return None
    observed = {stack: _observe(selection, stack) for stack in Stack}
    _sharpen_causes(observed, all(baseline.dynamic_shape for baseline in baselines))
    effects = {stack: learn(observations) for stack, observations in observed.items() if observations}
    facts = {fact for cases in effects.values() for case in cases for fact in case.condition or ()}
    signature = selection.signature()
    # torch leaves the pointwise tag off many in-place ops, such as that of `F.mish(x, inplace=True)`.
    out_of_place = [baseline for baseline in baselines if not baseline.view]
    return Spelling(
        name,
        _common_result({baseline.result for baseline in baselines}),
        effects,
        signature if signature.numbers or any("." in fact for fact in facts) else Signature(),
        selection.constructor if any(fact.startswith(CONSTRUCTOR) for fact in facts) else Signature(),
        pointwise=all(baseline.pointwise for baseline in out_of_place or baselines),
        view=all(baseline.view for baseline in baselines),
        differentiable=any(baseline.differentiable for baseline in baselines),
    )


def _observe(selection: Selection, stack: Stack) -> list[Observation]:
    """Most spellings are fine, so the further trials are run only once some effect has shown."""
    first, further = [], []
    for subject in selection.subjects:
        whole, *partial = trials_of(subject, stack)
        first.append(whole)
        (first if subject.thorough else further).extend(partial)
    observations = list(_run(selection, first))
    further = random.Random(0).sample(further, min(len(further), MOST_FURTHER_TRIALS))
    if any(observation.effects for observation in observations):
        observations += _run(selection, further)
    if Cause.RANDOMNESS in _causes(observations) and stack is not Stack.LEGACY:
        observations += _run(selection, _other_randomness(first + further))
    return observations


def _run(selection: Selection, planned: Iterable[Trial]) -> Iterator[Observation]:
    for trial in planned:
        torch.default_generator.manual_seed(0)
        if record := trials.run(trial):
            yield Observation(
                selection.facts(trial.call()), record.effects, record.finished, id(trial.sample)
            )


def trials_of(subject: Subject, stack: Stack) -> list[Trial]:
    """The trials of a sample, starting with the one in which every operand takes part."""
    sample, differentiable = subject.sample, subject.baseline.differentiable
    batched = subsets(sample.tensor_slots())
    if stack in (Stack.VMAP, Stack.LEGACY):
        return [Trial(sample, stack, some) for some in batched]
    if stack is not Stack.VMAP_GRAD:
        return [Trial(sample, stack, (), some) for some in subsets(differentiable)]
    pairs = [
        *itertools.product(batched, (differentiable, ())),
        *((batched[0], s) for s in subsets(differentiable)),
    ]
    return [Trial(sample, stack, *pair) for pair in dict.fromkeys(pairs)]


def _other_randomness(planned: list[Trial]) -> Iterator[Trial]:
    """Random ops are refused even where no operand is batched, and each setting refuses others."""
    one_a_sample = {id(trial.sample): trial for trial in reversed(planned)}.values()
    idle = [replace(t, batched=(), differentiated=()) for t in one_a_sample if t.batched or t.differentiated]
    yield from idle
    for randomness in ("same", "different"):
        yield from (replace(trial, randomness=randomness) for trial in planned + idle)


def _sharpen_causes(observed: dict[Stack, list[Observation]], dynamic_shape: bool) -> None:
    """Corrects two of torch's messages that do not name the true cause."""
    causes = _causes(observed[Stack.VMAP])
    if Cause.CONTROL_FLOW in causes and Cause.ITEM not in causes:
        # Under grad, `if x:` raises the error of `.item()`.
        observed[Stack.VMAP_GRAD] = _blame(observed[Stack.VMAP_GRAD], Cause.ITEM, Cause.CONTROL_FLOW)
    if dynamic_shape:
        observed[Stack.VMAP] = _blame(observed[Stack.VMAP], Cause.NO_RULE, Cause.DYNAMIC_SHAPE)


def _blame(observations: list[Observation], old: Cause, new: Cause) -> list[Observation]:
    return [
        replace(
            o, effects=frozenset(Effect(new, None, e.backward) if e.cause is old else e for e in o.effects)
        )
        for o in observations
    ]


def _causes(observations: list[Observation]) -> set[Cause | None]:
    return {effect.cause for observation in observations for effect in observation.effects}


def _common_result(results: set[Result]) -> Result:
    if results == {Result.TENSOR, Result.BOOL_TENSOR}:
        return Result.TENSOR
    return results.pop() if len(results) == 1 else Result.VARIES
