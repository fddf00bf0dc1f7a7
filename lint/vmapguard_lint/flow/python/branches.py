"""Statements that choose a path: `if`, `match`, `try` and `with`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import libcst as cst

from vmapguard_lint.flow.hierarchy import find_member
from vmapguard_lint.flow.lattice import join
from vmapguard_lint.flow.machine import Machine, Names
from vmapguard_lint.flow.objects import Instance, Invocation, Manager
from vmapguard_lint.flow.protocols import truth
from vmapguard_lint.flow.python import names, operators
from vmapguard_lint.flow.python.assignments import assign
from vmapguard_lint.flow.values import Value
from vmapguard_lint.project.syntax import statements_of, walk

Path = Callable[[], bool]
_CATCH_VMAP_ERRORS = frozenset({"BaseException", "Exception", "RuntimeError", "ValueError"})


def merge(states: Sequence[Names], combine: Callable[[Value, Value], Value] = join) -> Names:
    merged = dict(states[0])
    for state in states[1:]:
        for name, value in state.items():
            known = merged.get(name, value)
            merged[name] = value if known is value else combine(known, value)
    return merged


def run_paths(m: Machine, paths: Iterable[Path]) -> bool:
    """Run each path from the present variables, and go on with what all that reach their end agree on."""
    scope, start, ends = m.frame.scope, m.frame.scope.names, []
    exits_before = _count_exits(m)
    for path in paths:
        scope.names = dict(start)
        with m.within(guesses=m.guess()):
            if path():
                ends.append(scope.names)
    if ends:
        scope.names = merge(ends)
    if _count_exits(m) > exits_before:  # The code that follows is now skipped on some path.
        m.context = replace(m.context, guesses=m.guess())
    return bool(ends)


def run_if(m: Machine, node: cst.If) -> bool:
    def otherwise() -> bool:
        if isinstance(node.orelse, cst.If):
            return run_if(m, node.orelse)
        return node.orelse is None or m.execute(node.orelse.body.body)

    taken = operators.condition(m, node.test, "`if`", node)
    if taken is None:
        return run_paths(m, [partial(m.execute, node.body.body), otherwise])
    return m.execute(node.body.body) if taken else otherwise()


def run_match(m: Machine, node: cst.Match) -> bool:
    subject = m.evaluate(node.subject)
    paths: list[Path] = []
    for case in node.cases:
        matches = _matches(m, subject, case.pattern)
        if matches is not False:
            paths.append(partial(_run_case, m, case))
        if matches and case.guard is None:
            return paths[0]() if len(paths) == 1 else run_paths(m, paths)
    return run_paths(m, [*paths, lambda: True])


def run_try(m: Machine, node: cst.Try | cst.TryStar) -> bool:
    def attempt() -> bool:
        with m.within(errors_caught=m.context.errors_caught or any(map(_swallows_errors, node.handlers))):
            finished = m.execute(node.body.body)
        return finished and (node.orelse is None or m.execute(node.orelse.body.body))

    def recover(handler: cst.ExceptHandler | cst.ExceptStarHandler) -> bool:
        if handler.name is not None:
            assign(m, handler.name.name, m.unknown())
        return m.execute(handler.body.body)

    # An import that fails is an old version's business, or a missing package's.
    imports = any(isinstance(s, (cst.Import, cst.ImportFrom)) for s in statements_of(node.body.body))
    if imports or not node.handlers:
        goes_on = attempt()
    else:
        goes_on = run_paths(m, [attempt, *(partial(recover, handler) for handler in node.handlers)])
    return (node.finalbody is None or m.execute(node.finalbody.body.body)) and goes_on


def run_with(m: Machine, node: cst.With) -> bool:
    changes = {}
    for item in node.items:
        manager = m.evaluate(item.item)
        changes.update(manager.changes if isinstance(manager, Manager) else {})
        entered: Value = m.unknown()
        if isinstance(manager, Instance) and find_member(manager.cls, "__enter__"):
            entered = m.call_method(manager, "__enter__", Invocation(m.spot(item.item)))
        if item.asname is not None:
            assign(m, item.asname.name, entered)
    with m.within(**changes):
        return m.execute(node.body.body) or "errors_caught" in changes


def _count_exits(m: Machine) -> int:
    return len(m.frame.returns) + sum(len(loop.breaks) + len(loop.continues) for loop in m.frame.loops)


def _swallows_errors(handler: cst.ExceptHandler | cst.ExceptStarHandler) -> bool:
    caught = [] if handler.type is None else [n.value for n in walk(handler.type) if isinstance(n, cst.Name)]
    reraises = isinstance(statements_of(handler.body.body)[-1], cst.Raise)
    return not reraises and (handler.type is None or not _CATCH_VMAP_ERRORS.isdisjoint(caught))


def _matches(m: Machine, subject: Value, pattern: cst.MatchPattern) -> bool | None:
    match pattern:
        case cst.MatchAs(pattern=None):
            return True
        case cst.MatchValue():
            equal = operators.compare(m, "eq", subject, m.evaluate(pattern.value), m.spot(pattern))
            return truth(m, equal, m.spot(pattern), "`case`")
        case cst.MatchOr():
            answers = {_matches(m, subject, option.pattern) for option in pattern.patterns}
            return True if True in answers else None if None in answers else False
    return None


def _run_case(m: Machine, case: cst.MatchCase) -> bool:
    for node in walk(case.pattern):
        if isinstance(node, (cst.MatchAs, cst.MatchStar)) and node.name is not None:
            names.store(m, node.name.value, m.unknown(), m.spot(node))
    if case.guard is not None and operators.condition(m, case.guard, "`if`") is False:
        return False
    return m.execute(case.body.body)
