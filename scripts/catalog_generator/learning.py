"""Finds the facts that decide whether an effect occurs. No condition is kept that any trial contradicts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.facts import NO, OPAQUE, YES, Facts
from pytest_vmapguard.catalog.spellings import Case, Condition, Effect

Term = tuple[str, str]
"""A fact and its value."""

MOST_TERMS = 4
NARROW_TO_WIDE = {
    ("boolean", YES): -3,
    ("tensor", YES): -2,
    ("given", NO): -2,
    ("given", YES): 1,
    ("tensor", NO): 1,
    ("boolean", NO): 2,
    ("batched", NO): 1,
    ("differentiated", NO): 2,
}
NUMBER_CLASSES = ("0", "1", "negative", "positive")


@dataclass(frozen=True)
class Observation:
    call: Call
    facts: Facts
    effects: frozenset[Effect]
    sample: int


def learn(observations: Sequence[Observation]) -> tuple[Case, ...]:
    effects = {effect for observation in observations for effect in observation.effects}
    cases = []
    for effect in sorted(effects, key=_order):
        cases += _cases(effect, observations, {effect}.__contains__)
    for summary, members in _summaries(effects):
        known = [case.condition for case in cases if case.effect in members]
        found = _cases(summary, observations, members.__contains__)
        cases += [case for case in found if case.condition is not None and case.condition not in known]
    return tuple(cases)


def _order(effect: Effect) -> tuple[bool, str, str]:
    return effect.backward, effect.cause.value if effect.cause else "", effect.op or ""


def _summaries(effects: set[Effect]) -> Iterator[tuple[Effect, set[Effect]]]:
    """Effects that differ only in their op, as one: a call may be sure to fall back, but not in which op."""
    for (backward, _), group in itertools.groupby(sorted(effects, key=_order), lambda e: _order(e)[:2]):
        members = list(group)
        packets = {(effect.op or "").partition(".")[0] for effect in members}
        if len(members) > 1:
            yield (
                Effect(members[0].cause, packets.pop() if len(packets) == 1 else None, backward),
                set(members),
            )


def _cases(
    effect: Effect, observations: Sequence[Observation], counts: Callable[[Effect], bool]
) -> list[Case]:
    showing = [o for o in observations if any(map(counts, o.effects))]
    premise = _premise(effect, showing)
    lacking = [
        o.facts
        for o in observations
        if not any(map(counts, o.effects))
        and not _is_cut_short(o, effect)
        and premise.items() <= o.facts.items()
    ]
    conjunctions, explained = _explain(showing, lacking)
    conditions = _merge([{**{k: (v,) for k, v in (*premise.items(), *terms)}} for terms in conjunctions])
    return [Case(effect, condition) for condition in [*conditions, *([] if explained else [None])]]


def _premise(effect: Effect, showing: Sequence[Observation]) -> Facts:
    """Trials without a batched or differentiated operand are seldom run, so none can be relied on."""
    needed = ["batched", "differentiated"] if effect.backward else ["batched"]
    premise = {fact: YES for fact in needed if all(o.facts[fact] == YES for o in showing)}
    return premise


def _is_cut_short(observation: Observation, effect: Effect) -> bool:
    """Whether the trial raised before it could show the effect."""
    errors = [other for other in observation.effects if other.cause is not None]
    return any(effect.cause is None or effect.backward > error.backward for error in errors)


def _explain(showing: Sequence[Observation], lacking: list[Facts]) -> tuple[list[tuple[Term, ...]], bool]:
    """Conjunctions that hold for none of `lacking`, and whether they cover all of `showing`."""
    if not lacking:
        return [()], True
    terms = sorted(filter(_is_usable, dict.fromkeys(t for o in showing for t in o.facts.items())), key=_trust)
    holds = {term: _mask(o.facts.get(term[0]) == term[1] for o in showing) for term in terms}
    admits = {term: _mask(facts.get(term[0]) == term[1] for facts in lacking) for term in terms}
    # Of terms that no trial tells apart, the most trusted stands for all.
    distinct = {(holds[term], admits[term]): term for term in reversed(terms)}
    useful = sorted((t for t in distinct.values() if admits[t] != (1 << len(lacking)) - 1), key=_trust)
    candidates = dict(_conjunctions(useful, holds, admits, (), -1, -1))
    supported = {c: mask for c, mask in candidates.items() if _is_supported(c, mask, showing)}
    uncovered, chosen = (1 << len(showing)) - 1, []
    while supported and uncovered:
        best = max(
            supported, key=lambda c: (supported[c] & uncovered).bit_count() / sum(map(_cost, c)) ** 0.5
        )
        if not supported[best] & uncovered:
            break
        chosen.append(best)
        uncovered &= ~supported.pop(best)
    return chosen, not uncovered


def _conjunctions(
    terms: list[Term],
    holds: dict[Term, int],
    admits: dict[Term, int],
    prefix: tuple[Term, ...],
    covered: int,
    admitted: int,
) -> Iterator[tuple[tuple[Term, ...], int]]:
    """Each extension of `prefix` that admits no counterexample, with the trials that it covers."""
    for index, term in enumerate(terms):
        now_covered, now_admitted = covered & holds[term], admitted & admits[term]
        if not now_covered or now_admitted == admitted:
            continue
        if not now_admitted:
            yield (*prefix, term), now_covered
        elif len(prefix) + 1 < MOST_TERMS:
            yield from _conjunctions(
                terms[index + 1 :], holds, admits, (*prefix, term), now_covered, now_admitted
            )


def _is_supported(terms: tuple[Term, ...], mask: int, showing: Sequence[Observation]) -> bool:
    """Ranks and numbers agree by chance too easily for one sample to prove anything."""
    weak = sum(_cost(term) > 2 for term in terms)
    return not weak or len({o.sample for index, o in enumerate(showing) if mask >> index & 1}) > weak


def _is_usable(term: Term) -> bool:
    fact, value = term
    is_axis = (
        any(word in fact for word in ("dim", "axis")) and value in NUMBER_CLASSES and fact.endswith("value")
    )
    return value != OPAQUE and not is_axis


def _cost(term: Term) -> int:
    """Low for a fact that is likely to be the true reason, and that a linter is likely to know."""
    fact, value = term
    aspect = fact.rpartition(".")[2]
    if aspect == "rank" or (aspect == "value" and value in NUMBER_CLASSES):
        return 3
    return 1 if aspect in ("randomness", "training", "batched", "differentiated") else 2


def _trust(term: Term) -> tuple[int, int]:
    """Of two terms that cost the same, the narrower comes first: it errs on the side of silence."""
    fact, value = term
    aspect = fact.rpartition(".")[2]
    return _cost(term), NARROW_TO_WIDE.get((aspect, value), 0)


def _mask(flags: Iterator[bool]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def _merge(conditions: list[dict[str, tuple[str, ...]]]) -> list[Condition]:
    """Joins conditions that differ in the values of one fact."""
    for first, second in itertools.combinations(conditions, 2):
        differing = [fact for fact in first if first[fact] != second.get(fact)]
        if first.keys() == second.keys() and len(differing) == 1:
            (fact,) = differing
            joined = first | {fact: tuple(sorted(first[fact] + second[fact]))}
            return _merge([joined if c is first else c for c in conditions if c is not second])
    return list(conditions)
