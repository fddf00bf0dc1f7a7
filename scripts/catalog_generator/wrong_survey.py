"""Finds the spellings that vmap computes wrongly, and learns when."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from catalog_generator import eager
from catalog_generator.explaining import Observation
from catalog_generator.learning import learn
from catalog_generator.loop_comparison import Comparison
from catalog_generator.samples import (
    CALL,
    Arguments,
    Sample,
    Slot,
    Source,
    function_sample,
    is_public,
    tensors_in,
)
from catalog_generator.selection import Selection, usable_samples
from catalog_generator.trials import subsets
from pytest_vmapguard.catalog.spellings import Case, Effect
from pytest_vmapguard.catalog.wrong_results import Nesting, WrongResults
from pytest_vmapguard.dispatch.cond_rule import cond_op

SCREENED_SAMPLES = 3
MOST_ELEMENTS = 2000
_SCREENED = (Nesting.VMAP, Nesting.VMAP_VMAP, Nesting.VMAP_JACREV, Nesting.VMAP_JACFWD, Nesting.VMAP_HESSIAN)
_FORWARD = (Nesting.VMAP, Nesting.VMAP_VMAP)


def further_sources() -> dict[str, Source]:
    """`torch.cond` compiles its branches at every call, and then calls the op that has the rule."""

    def cond() -> Iterator[Sample]:
        for pred in (True, False):
            operands = (torch.rand(3), torch.rand(3))
            branches = (lambda a, b: (a - b,), lambda a, b: (a * b,))
            yield Sample(Arguments(torch.tensor(pred), *branches, operands).operands(CALL), lambda _: cond_op)

    def cdist() -> Iterator[Sample]:
        """torch's samples all name a `compute_mode`."""
        for options in ({}, {"p": 1}, {"p": 2}, {"p": 3}):
            yield function_sample("torch.cdist", Arguments(torch.rand(4, 3), torch.rand(5, 3), **options))

    def matrices(name: str) -> Iterator[Sample]:
        """torch has one sample of each rank, which is too few to learn that the rank decides."""
        for shape in ((3, 3), (4, 4), (2, 4, 4)):
            yield function_sample(name, Arguments(torch.rand(shape) + 2 * torch.eye(shape[-1])))

    names = map(
        ".".join, itertools.product(("torch", "torch.linalg", "torch.Tensor"), ("det", "slogdet", "logdet"))
    )
    determinants = {name: partial(matrices, name) for name in names if is_public(name)}
    return {"torch.cond": cond, "torch.cdist": cdist, **determinants}


def survey_all(sources: Mapping[str, Sequence[Source]]) -> Iterator[WrongResults]:
    """Most spellings are right, so a few comparisons come first. Aliases share their verdict."""
    is_suspect: dict[object, bool] = {}
    for name, offered in sources.items():
        for sample in _screened_samples(offered):
            key = eager.ops_of(sample), repr(sample.describe()), *_shapes(sample)
            if key not in is_suspect:
                is_suspect[key] = any(each.is_wrong() and each.guilty_op() for each in _screening(sample))
            if is_suspect[key] and (found := _survey(name, Selection(name, offered))):
                yield found
                break


def _shapes(sample: Sample) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(list(sample.operands.values()))]


def _is_telling(sample: Sample) -> bool:
    """With a single element, or a single row, most mix-ups change nothing."""
    shapes = _shapes(sample)
    return bool(shapes) and 1 not in shapes[0] and sum(shape.numel() for shape in shapes) <= MOST_ELEMENTS


def _screened_samples(offered: Sequence[Source]) -> Iterator[Sample]:
    for source in offered:
        samples = list(filter(_is_telling, usable_samples(source)))
        one_of_each = {sample.tensor_slots(): sample for sample in samples}
        spread = samples[:: max(1, len(samples) // SCREENED_SAMPLES)][:SCREENED_SAMPLES]
        yield from {id(sample): sample for sample in (*spread, *one_of_each.values())}.values()


def _screening(sample: Sample) -> Iterator[Comparison]:
    differentiable = eager.baseline_of(sample).differentiable
    for nesting in _SCREENED:
        yield from itertools.islice(
            _comparisons(sample, nesting, differentiable), None if nesting in _FORWARD else 1
        )


def _comparisons(sample: Sample, nesting: Nesting, differentiable: tuple[Slot, ...]) -> Iterator[Comparison]:
    """The first is the one in which every operand takes part."""
    slots = sample.tensor_slots()
    if nesting is Nesting.VMAP:
        for some in subsets(slots):
            yield (plain := Comparison(sample, nesting, (some,)))
            if plain.maps_integers():
                yield Comparison(sample, nesting, (some,), negative=True)
    elif nesting is Nesting.VMAP_VMAP:
        for slot in slots[:3] if len(slots) > 1 else ():
            others = tuple(other for other in slots if other != slot)
            yield from (
                Comparison(sample, nesting, levels) for levels in (((slot,), others), (others, (slot,)))
            )
    elif differentiable:
        mixes = [(some,) for some in subsets(slots)] if nesting.name.startswith("VMAP") else [()]
        for levels, some in itertools.product(mixes, subsets(differentiable)):
            yield Comparison(sample, nesting, levels, some)


def _survey(name: str, selection: Selection) -> WrongResults | None:
    subjects = [subject for subject in selection.subjects if _is_telling(subject.sample)]
    cases = {}
    for nesting in Nesting:
        planned = (c for s in subjects for c in _comparisons(s.sample, nesting, s.baseline.differentiable))
        if found := _cases(selection, nesting, list(planned)):
            cases[nesting] = found
    return WrongResults(name, cases, selection.signature(), selection.constructor) if cases else None


def _cases(selection: Selection, nesting: Nesting, planned: list[Comparison]) -> tuple[Case, ...]:
    observations, by_values, guilty = [], set(), {}
    for comparison in planned:
        is_wrong = comparison.is_wrong()
        # Naming the rule costs far more than comparing, and one mix of operands reaches one rule.
        mix = comparison.levels, comparison.differentiated, comparison.sample.tensor_slots()
        if is_wrong and not guilty.get(mix):
            guilty[mix] = comparison.guilty_op()
        op = guilty[mix] if is_wrong else None
        if is_wrong is None or (is_wrong and op is None):
            continue
        effects = frozenset([Effect(None, op, nesting not in _FORWARD)] if op else [])
        if comparison.negative:  # No fact tells the sign of an index.
            by_values |= effects
        else:
            facts = selection.facts(comparison.call())
            observations.append(Observation(facts, effects, True, id(comparison.sample)))
    # Where the same facts go with a right result too, the call is wrong only sometimes. The rest is sure.
    right = [each.facts for each in observations if not each.effects]
    by_values.update(effect for each in observations if each.facts in right for effect in each.effects)
    decided = [each for each in observations if not each.effects or each.facts not in right]
    learnt = [case for case in learn(decided) if case.effect.op]
    unsure = [Case(effect, None) for effect in sorted(by_values, key=repr)]
    return (*learnt, *(case for case in unsure if case not in learnt))
