"""The patterns of `match`: whether one fits a value, and what it captures."""

from collections.abc import Iterable

import libcst as cst

from vmapguard_lint.flow.core.data import Dict, Seq, Tensor
from vmapguard_lint.flow.core.hierarchy import all_fields, find_member
from vmapguard_lint.flow.core.identity import is_same
from vmapguard_lint.flow.core.interpreter import Interpreter, Variables
from vmapguard_lint.flow.core.objects import Class
from vmapguard_lint.flow.core.protocols import truth
from vmapguard_lint.flow.core.values import Const, Value, any_of
from vmapguard_lint.flow.models.introspection import is_instance


def fits(interp: Interpreter, subject: Value, pattern: cst.MatchPattern, captured: Variables) -> bool | None:
    """None if it is not known. A name that is not put into `captured` holds an unknown value."""
    spot = interp.spot(pattern)
    match pattern:
        case cst.MatchAs():
            if pattern.name is not None:
                captured[pattern.name.value] = subject
            return pattern.pattern is None or fits(interp, subject, pattern.pattern, captured)
        case cst.MatchValue():
            return truth(
                interp, interp.operate("eq", subject, interp.evaluate(pattern.value), spot), spot, "`case`"
            )
        case cst.MatchSingleton():
            return is_same(subject, interp.evaluate(pattern.value))
        case cst.MatchOr():
            return any_of({fits(interp, subject, option.pattern, {}) for option in pattern.patterns})
        case cst.MatchClass():
            return _fits_class(interp, subject, pattern, captured)
        case cst.MatchList() | cst.MatchTuple() | cst.MatchMapping() if _is_single(subject):
            return False
        case cst.MatchList() | cst.MatchTuple() if isinstance(subject, Seq):
            return _fits_sequence(interp, subject, pattern, captured)
        case cst.MatchMapping() if isinstance(subject, Dict):
            return _all(_fits_entry(interp, subject, element, captured) for element in pattern.elements)
    return None


def _is_single(subject: Value) -> bool:
    return isinstance(subject, Const) or (isinstance(subject, Tensor) and not subject.opaque)


def _all(answers: Iterable[bool | None]) -> bool | None:
    found = set()
    for answer in answers:
        if answer is False:
            return False
        found.add(answer)
    return None if None in found else True


def _fits_class(
    interp: Interpreter, subject: Value, pattern: cst.MatchClass, captured: Variables
) -> bool | None:
    cls = interp.evaluate(pattern.cls)
    belongs = is_instance(subject, cls)
    if belongs is False or (belongs is None and isinstance(subject, Tensor)):
        return belongs
    fields = all_fields(cls) if isinstance(cls, Class) and not find_member(cls, "__match_args__") else []
    named = [*zip(fields, (each.value for each in pattern.patterns), strict=False)]
    are_all_named = len(named) == len(pattern.patterns)
    named += [(each.key.value, each.pattern) for each in pattern.kwds]
    parts = (
        fits(interp, interp.attribute(subject, name, interp.spot(part)), part, captured)
        for name, part in named
    )
    return _all([belongs, are_all_named or None, _all(parts)])


def _fits_sequence(
    interp: Interpreter, subject: Seq, pattern: cst.MatchList | cst.MatchTuple, captured: Variables
) -> bool | None:
    if subject.rest is not None or subject.kind not in ("tuple", "list"):
        return None
    parts, items = list(pattern.patterns), list(subject.items)
    spare = len(items) - len(parts)
    for index, part in enumerate(parts):
        if isinstance(part, cst.MatchStar) and spare >= -1:
            items[index : index + spare + 1] = [
                Seq("list", items[index : index + spare + 1], None, interp.context)
            ]
            if part.name is not None:
                captured[part.name.value] = items[index]
    return len(items) == len(parts) and _all(
        fits(interp, item, part.value, captured)
        for item, part in zip(items, parts, strict=True)
        if isinstance(part, cst.MatchSequenceElement)
    )


def _fits_entry(
    interp: Interpreter, subject: Dict, element: cst.MatchMappingElement, captured: Variables
) -> bool | None:
    key = interp.evaluate(element.key)
    if isinstance(key, Const) and key.value in subject.entries:
        return fits(interp, subject.entries[key.value], element.pattern, captured)
    return False if isinstance(key, Const) and subject.rest is None else None
