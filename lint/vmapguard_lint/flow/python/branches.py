"""Statements that choose a path: `if`, `match` and `try`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import libcst as cst

from vmapguard_lint.flow.lattice import join
from vmapguard_lint.flow.machine import Machine, Names
from vmapguard_lint.flow.python import names, operators, patterns, rare_paths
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

    if names.dotted_name(node.test).endswith("TYPE_CHECKING"):  # Annotations need its imports.
        m.execute([s for s in statements_of(node.body.body) if isinstance(s, (cst.Import, cst.ImportFrom))])
    taken = operators.condition(m, node.test, "`if`", node)
    if taken is None:
        is_rare = bool(m.context.levels) and rare_paths.is_rare(node)
        return run_paths(m, [partial(_run_block, m, node.body, is_rare), otherwise])
    return m.execute(node.body.body) if taken else otherwise()


def run_match(m: Machine, node: cst.Match) -> bool:
    subject = m.evaluate(node.subject)
    paths: list[Path] = []
    for case in node.cases:
        captured: Names = {}
        taken = patterns.fits(m, subject, case.pattern, captured)
        if taken is False:
            continue
        _capture(m, case, captured)
        guard = case.guard is None or operators.condition(m, case.guard, "`if`")
        if guard is not False:
            paths.append(partial(_run_case, m, case, captured))
        if taken and guard:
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
        return _run_block(m, handler.body, is_rare=bool(m.context.levels))

    # An import that fails is an old version's business, or a missing package's.
    imports = any(isinstance(s, (cst.Import, cst.ImportFrom)) for s in statements_of(node.body.body))
    if imports or not node.handlers:
        goes_on = attempt()
    else:
        goes_on = run_paths(m, [attempt, *(partial(recover, handler) for handler in node.handlers)])
    return (node.finalbody is None or m.execute(node.finalbody.body.body)) and goes_on


def _run_block(m: Machine, block: cst.BaseSuite, is_rare: bool) -> bool:
    """What would raise in a block that seldom runs under a transform is not reported."""
    if not is_rare:
        return m.execute(block.body)
    with m.within(errors_caught=True):
        return m.execute(block.body)


def _count_exits(m: Machine) -> int:
    return len(m.frame.returns) + sum(len(loop.breaks) + len(loop.continues) for loop in m.frame.loops)


def _swallows_errors(handler: cst.ExceptHandler | cst.ExceptStarHandler) -> bool:
    caught = [] if handler.type is None else [n.value for n in walk(handler.type) if isinstance(n, cst.Name)]
    reraises = isinstance(statements_of(handler.body.body)[-1], cst.Raise)
    return not reraises and (handler.type is None or not _CATCH_VMAP_ERRORS.isdisjoint(caught))


def _capture(m: Machine, case: cst.MatchCase, captured: Names) -> None:
    for node in walk(case.pattern):
        if isinstance(node, (cst.MatchAs, cst.MatchStar)) and node.name is not None:
            names.store(m, node.name.value, captured.get(node.name.value) or m.unknown(), m.spot(node))


def _run_case(m: Machine, case: cst.MatchCase, captured: Names) -> bool:
    _capture(m, case, captured)
    return m.execute(case.body.body)
