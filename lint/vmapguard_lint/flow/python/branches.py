"""Statements that choose a path: `if`, `match` and `try`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import libcst as cst

from vmapguard_lint.flow.core.interpreter import Interpreter, Variables
from vmapguard_lint.flow.core.lattice import join
from vmapguard_lint.flow.core.values import Value
from vmapguard_lint.flow.heuristics import rare_paths
from vmapguard_lint.flow.python import operators, patterns, variables
from vmapguard_lint.flow.python.assignments import assign
from vmapguard_lint.project.syntax import dotted_name, last_statement, statements_of, walk

Path = Callable[[], bool]
_CATCH_VMAP_ERRORS = frozenset({"BaseException", "Exception", "RuntimeError", "ValueError"})


def merge(states: Sequence[Variables], combine: Callable[[Value, Value], Value] = join) -> Variables:
    merged = dict(states[0])
    for state in states[1:]:
        for name, value in state.items():
            known = merged.get(name, value)
            merged[name] = value if known is value else combine(known, value)
    return merged


def run_paths(interp: Interpreter, paths: Iterable[Path]) -> bool:
    """Run each path from the present variables, and go on with what all that reach their end agree on."""
    scope, start, ends = interp.frame.scope, interp.frame.scope.names, []
    exits_before = _count_exits(interp)
    for path in paths:
        scope.names = dict(start)
        with interp.within(open_branches=interp.with_new_branch()):
            if path():
                ends.append(scope.names)
    if ends:
        scope.names = merge(ends)
    if _count_exits(interp) > exits_before:  # The code that follows is now skipped on some path.
        interp.context = replace(interp.context, open_branches=interp.with_new_branch())
    return bool(ends)


def run_if(interp: Interpreter, node: cst.If) -> bool:
    def otherwise() -> bool:
        if isinstance(node.orelse, cst.If):
            return run_if(interp, node.orelse)
        return node.orelse is None or interp.execute(node.orelse.body.body)

    if dotted_name(node.test).endswith("TYPE_CHECKING"):  # Annotations need its imports.
        interp.execute(
            [s for s in statements_of(node.body.body) if isinstance(s, (cst.Import, cst.ImportFrom))]
        )
    taken = operators.condition(interp, node.test, "if", node)
    if taken is None:
        is_rare = bool(interp.context.levels) and rare_paths.is_rare(node)
        return run_paths(interp, [partial(_run_block, interp, node.body, is_rare), otherwise])
    return interp.execute(node.body.body) if taken else otherwise()


def run_match(interp: Interpreter, node: cst.Match) -> bool:
    subject = interp.evaluate(node.subject)
    paths: list[Path] = []
    for case in node.cases:
        captured: Variables = {}
        taken = patterns.fits(interp, subject, case.pattern, captured)
        if taken is False:
            continue
        _capture(interp, case, captured)
        guard = case.guard is None or operators.condition(interp, case.guard, "if")
        if guard is not False:
            paths.append(partial(_run_case, interp, case, captured))
        if taken and guard:
            return paths[0]() if len(paths) == 1 else run_paths(interp, paths)
    return run_paths(interp, [*paths, lambda: True])


def run_try(interp: Interpreter, node: cst.Try | cst.TryStar) -> bool:
    def attempt() -> bool:
        with interp.within(
            errors_caught=interp.context.errors_caught or any(map(_swallows_errors, node.handlers))
        ):
            finished = interp.execute(node.body.body)
        return finished and (node.orelse is None or interp.execute(node.orelse.body.body))

    def recover(handler: cst.ExceptHandler | cst.ExceptStarHandler) -> bool:
        if handler.name is not None:
            assign(interp, handler.name.name, interp.unknown())
        return _run_block(interp, handler.body, is_rare=bool(interp.context.levels))

    # An import that fails is an old version's business, or a missing package's.
    imports = any(isinstance(s, (cst.Import, cst.ImportFrom)) for s in statements_of(node.body.body))
    if imports or not node.handlers:
        goes_on = attempt()
    else:
        goes_on = run_paths(interp, [attempt, *(partial(recover, handler) for handler in node.handlers)])
    return (node.finalbody is None or interp.execute(node.finalbody.body.body)) and goes_on


def _run_block(interp: Interpreter, block: cst.BaseSuite, is_rare: bool) -> bool:
    """What would raise in a block that seldom runs under a transform is not reported."""
    if not is_rare:
        return interp.execute(block.body)
    with interp.within(errors_caught=True):
        return interp.execute(block.body)


def _count_exits(interp: Interpreter) -> int:
    return len(interp.frame.returns) + sum(
        len(loop.breaks) + len(loop.continues) for loop in interp.frame.loops
    )


def _swallows_errors(handler: cst.ExceptHandler | cst.ExceptStarHandler) -> bool:
    caught = [] if handler.type is None else [n.value for n in walk(handler.type) if isinstance(n, cst.Name)]
    reraises = isinstance(last_statement(handler.body), cst.Raise)
    return not reraises and (handler.type is None or not _CATCH_VMAP_ERRORS.isdisjoint(caught))


def _capture(interp: Interpreter, case: cst.MatchCase, captured: Variables) -> None:
    for node in walk(case.pattern):
        if isinstance(node, (cst.MatchAs, cst.MatchStar)) and node.name is not None:
            variables.store(
                interp, node.name.value, captured.get(node.name.value) or interp.unknown(), interp.spot(node)
            )


def _run_case(interp: Interpreter, case: cst.MatchCase, captured: Variables) -> bool:
    _capture(interp, case, captured)
    return interp.execute(case.body.body)
