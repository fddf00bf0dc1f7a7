"""Finds the facts that decide whether an effect occurs. No condition is kept that any trial contradicts."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_vmapguard.catalog.facts import NO, OPAQUE, YES, Facts
from pytest_vmapguard.catalog.outcomes import Cause
from pytest_vmapguard.catalog.spellings import Case, Condition, Effect

Term = tuple[str, str]
"""A fact and its value."""

MOST_TERMS = 4
MOST_CONJUNCTIONS = 6
NARROW_TO_WIDE = {
    ("boolean", YES): -3,
    ("tensor", YES): -2,
    ("given", NO): -2,
    ("given", YES): 1,
    ("tensor", NO): 1,
    ("boolean", NO): 2,
    ("list", NO): 2,
    ("batched", NO): 1,
    ("differentiated", NO): 2,
}
NUMBER_CLASSES = ("0", "1", "negative", "positive")


@dataclass(frozen=True)
class Observation:
    facts: Facts
    effects: frozenset[Effect]
    finished: bool
    sample: int


def learn(observations: Sequence[Observation]) -> tuple[Case, ...]:
    effects = {effect for observation in observations for effect in observation.effects}
    cases = []
    for effect in sorted(effects, key=_order):
        cases += _cases(effect, {effect}, observations)
    for summary, members in _summaries(effects):
        known = [case.condition for case in cases if case.effect in members]
        found = _cases(summary, members, observations)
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


def _cases(effect: Effect, members: set[Effect], observations: Sequence[Observation]) -> list[Case]:
    """When a trial shows one of `members`. Each `randomness=` has its own reasons to refuse a random op."""
    groups = defaultdict(list)
    for observation in observations:
        groups[observation.facts["randomness"] if effect.cause is Cause.RANDOMNESS else None].append(
            observation
        )
    conditions, explained = [], True
    for setting, group in groups.items():
        found = _conditions(effect, members, group)
        explained &= found is not None
        conditions += [{"randomness": setting} | facts if setting else facts for facts in found or ()]
    merged = _merge([{fact: (value,) for fact, value in facts.items()} for facts in conditions])
    return [Case(effect, condition) for condition in [*merged, *([] if explained else [None])]]


def _conditions(
    effect: Effect, members: set[Effect], observations: Sequence[Observation]
) -> list[Facts] | None:
    showing = [o for o in observations if o.effects & members]
    if not showing:
        return []
    premise = _premise(effect, showing)
    comparable = [
        o for o in observations if premise.items() <= o.facts.items() and not _is_cut_short(o, effect)
    ]
    conjunctions = _explain(showing, [o.facts for o in comparable if not o.effects & members])
    if conjunctions is None:
        return None
    return [premise | dict(terms) | dict(_presence(terms, showing, observations)) for terms in conjunctions]


def _premise(effect: Effect, showing: Sequence[Observation]) -> Facts:
    """Few trials lack a batched or differentiated operand, so an effect needs one unless seen without."""
    needed = ["batched", "differentiated"] if effect.backward else ["batched"]
    return {fact: YES for fact in needed if all(o.facts[fact] == YES for o in showing)}


def _presence(
    terms: tuple[Term, ...], showing: Sequence[Observation], observations: Sequence[Observation]
) -> Iterator[Term]:
    """An absent argument is not batched either. Where only unbatched tensors were seen, say so."""
    covered = [o for o in showing if o.facts.items() >= set(terms)]
    affirmed = {fact.rpartition(".")[0] for fact, value in terms if value == YES}
    for name in dict.fromkeys(fact.rpartition(".")[0] for fact, value in terms if value == NO):
        given = f"{name}.given"
        is_optional = any(o.facts.get(given) == NO for o in observations)
        if is_optional and name not in affirmed and all(o.facts[given] == YES for o in covered):
            yield given, YES


def _is_cut_short(observation: Observation, effect: Effect) -> bool:
    """Whether the trial raised before it could show the effect."""
    errors = [other for other in observation.effects if other.cause is not None]
    if any(effect.cause is None or effect.backward > error.backward for error in errors):
        return True
    return effect.backward and not observation.finished


def _explain(showing: Sequence[Observation], lacking: list[Facts]) -> list[tuple[Term, ...]] | None:
    """A few conjunctions that together hold for all of `showing`, and for none of `lacking`.

    None if there are no such. What explains only a part is mostly chance.
    """
    if not lacking:
        return [()]
    terms = sorted(filter(_is_usable, dict.fromkeys(t for o in showing for t in o.facts.items())), key=_trust)
    holds = {term: _mask(o.facts.get(term[0]) == term[1] for o in showing) for term in terms}
    admits = {term: _mask(facts.get(term[0]) == term[1] for facts in lacking) for term in terms}
    # Of terms that no trial tells apart, the most trusted stands for all.
    distinct = {(holds[term], admits[term]): term for term in reversed(terms)}
    useful = sorted((t for t in distinct.values() if admits[t] != (1 << len(lacking)) - 1), key=_trust)
    candidates = dict(_conjunctions(useful, holds, admits, (), -1, -1))
    supported = {c: mask for c, mask in candidates.items() if _is_supported(c, mask, showing)}
    uncovered, chosen = (1 << len(showing)) - 1, []
    while supported and uncovered and len(chosen) < MOST_CONJUNCTIONS:
        best = max(supported, key=lambda c: (supported[c] & uncovered).bit_count() / _cost(*c) ** 0.25)
        chosen.append(best)
        uncovered &= ~supported.pop(best)
    return None if uncovered else chosen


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
    weak = sum(map(_is_weak, terms))
    return not weak or len({o.sample for index, o in enumerate(showing) if mask >> index & 1}) > weak


def _is_weak(term: Term) -> bool:
    fact, value = term
    return fact.endswith(".rank") or (fact.endswith(".value") and value in NUMBER_CLASSES)


def _is_usable(term: Term) -> bool:
    """Which axis or index a sample names does not decide an effect."""
    fact, value = term
    is_place = fact.endswith(".value") and any(word in fact for word in ("dim", "axis", "index"))
    return value != OPAQUE and not (is_place and value in NUMBER_CLASSES)


def _cost(*terms: Term) -> int:
    """Low for facts that are likely to be the true reason, and that a linter is likely to know."""
    cheap = {("batched", YES), ("differentiated", YES)}
    total = 0
    for fact, value in terms:
        is_cheap = fact in ("randomness", "training") or (fact.rpartition(".")[2], value) in cheap
        total += 1 if is_cheap else 3 if _is_weak((fact, value)) else 2
    return total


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
