"""Searches for a few conjunctions of facts that tell the trials with an effect from those without."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_vmapguard.catalog.facts import NO, OPAQUE, YES, Facts
from pytest_vmapguard.catalog.spellings import Effect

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
    """Equal for the trials of one sample."""


def explain(showing: Sequence[Observation], lacking: list[Facts]) -> list[tuple[Term, ...]] | None:
    """A few conjunctions that together hold for all of `showing`, and for none of `lacking`.

    None if there are no such. What explains only a part is mostly chance.
    """
    if not lacking:
        return [()]
    terms = sorted(filter(_is_usable, dict.fromkeys(t for o in showing for t in o.facts.items())), key=_trust)
    # Bit masks of the trials for which a term is true.
    holds = {term: _mask(o.facts.get(term[0]) == term[1] for o in showing) for term in terms}
    admits = {term: _mask(facts.get(term[0]) == term[1] for facts in lacking) for term in terms}
    # Of terms that no trial tells apart, the most trusted stands for all.
    distinct = {(holds[term], admits[term]): term for term in reversed(terms)}
    useful = sorted((t for t in distinct.values() if admits[t] != (1 << len(lacking)) - 1), key=_trust)
    candidates = dict(_conjunctions(useful, holds, admits, (), -1, -1))
    supported = {c: mask for c, mask in candidates.items() if _is_supported(c, mask, showing)}
    uncovered, chosen = (1 << len(showing)) - 1, []
    while supported and uncovered and len(chosen) < MOST_CONJUNCTIONS:
        # Mainly by what it newly covers; cost only decides between close rivals.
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
