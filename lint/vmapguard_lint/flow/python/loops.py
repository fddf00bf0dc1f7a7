"""Loops and comprehensions. A short known sequence is unrolled; any other loop runs twice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import libcst as cst

from vmapguard_lint.flow.containers import extend, selected, set_item
from vmapguard_lint.flow.lattice import advance, join_all
from vmapguard_lint.flow.machine import Exits, Machine
from vmapguard_lint.flow.objects import Scope
from vmapguard_lint.flow.protocols import items_of
from vmapguard_lint.flow.python import operators
from vmapguard_lint.flow.python.assignments import assign
from vmapguard_lint.flow.python.branches import merge
from vmapguard_lint.flow.values import Dict, Seq, Value

MAX_UNROLLED = 24
MAX_SURE_PASSES = 5
UNROLLING_STEPS = 10_000  # Past this much work, nested loops are no longer multiplied out.


def run_for(m: Machine, node: cst.For) -> bool:
    def one_pass(item: Value) -> bool:
        assign(m, node.target, item)
        return m.execute(node.body.body)

    def passes() -> bool:
        if not all(_run_pass(m, partial(one_pass, item)) for item in source.items):
            return False
        return source.rest is None or _repeat(m, partial(one_pass, source.rest))

    source = _source(m, node.iter)
    if source.rest is not None and any(isinstance(statement, cst.If) for statement in node.body.body):
        source.rest = selected(source.rest)
    return _run_loop(m, passes, node.orelse)


def run_while(m: Machine, node: cst.While) -> bool:
    def one_pass() -> bool:
        return operators.condition(m, node.test, "`while`") is not False and m.execute(node.body.body)

    def passes() -> bool:
        guesses, exits = m.context.guesses, m.frame.loops[-1]
        for _ in range(MAX_SURE_PASSES if m.budget.steps < UNROLLING_STEPS else 0):
            if (
                not operators.condition(m, node.test, "`while`")
                or exits.breaks
                or m.context.guesses != guesses
            ):
                break
            if not _run_pass(m, partial(m.execute, node.body.body)):
                return False
        if operators.condition(m, node.test, "`while`") is False:
            return True
        _repeat(m, one_pass)
        return not isinstance(node.test, cst.Name) or node.test.value != "True"

    return _run_loop(m, passes, node.orelse)


def leave(m: Machine, node: cst.Break | cst.Continue) -> bool:
    for loop in m.frame.loops[-1:]:
        (loop.breaks if isinstance(node, cst.Break) else loop.continues).append(dict(m.frame.scope.names))
    return False


def sequence_comprehension(m: Machine, node: cst.ListComp | cst.SetComp | cst.GeneratorExp) -> Value:
    def produce(is_filtered: bool) -> None:
        item = m.evaluate(node.elt)
        extend(m, result, Seq("list", [selected(item) if is_filtered else item]), m.spot(node))

    result = Seq("list", [], None, m.context)
    if not isinstance(node, cst.ListComp):
        result.kind = "set" if isinstance(node, cst.SetComp) else "iterator"
    _comprehend(m, node.for_in, produce)
    return result


def dict_comprehension(m: Machine, node: cst.DictComp) -> Value:
    def produce(is_filtered: bool) -> None:
        key, value = m.evaluate(node.key), m.evaluate(node.value)
        set_item(m, result, key, selected(value) if is_filtered else value, m.spot(node))

    result = Dict({}, None, m.context)
    _comprehend(m, node.for_in, produce)
    return result


def _source(m: Machine, node: cst.BaseExpression) -> Seq:
    source = items_of(m, m.evaluate(node), m.spot(node))
    if len(source.items) > (MAX_UNROLLED if m.budget.steps < UNROLLING_STEPS else 1):
        return Seq("iterator", [], join_all(source.members))
    return source


def _run_loop(m: Machine, passes: Callable[[], bool], orelse: cst.Else | None) -> bool:
    exits, frame, returns_before = Exits(), m.frame, len(m.frame.returns)
    frame.loops.append(exits)
    with m.within(guesses=m.context.guesses):
        exhausted = passes()
    frame.loops.pop()
    if len(frame.returns) > returns_before:
        m.context = replace(m.context, guesses=m.guess())
    ends = exits.breaks
    if exhausted and (orelse is None or m.execute(orelse.body.body)):
        ends.append(frame.scope.names)
    if ends:
        frame.scope.names = merge(ends)
    return bool(ends)


def _run_pass(m: Machine, body: Callable[[], bool]) -> bool:
    """Whether another pass can follow this one."""
    exits = m.frame.loops[-1]
    ends = [m.frame.scope.names] if body() else []
    ends, exits.continues = ends + exits.continues, []
    if ends:
        m.frame.scope.names = merge(ends)
    return bool(ends)


def _repeat(m: Machine, body: Callable[[], bool]) -> bool:
    """Run a first pass, and one that stands for all later ones."""
    scope = m.frame.scope
    for _ in range(2):
        before = dict(scope.names)
        with m.within(guesses=m.guess()):
            goes_on = _run_pass(m, body)
        scope.names = merge([before, scope.names], advance) if goes_on else before
        if not goes_on:
            break
    return True


def _comprehend(m: Machine, first: cst.CompFor, produce: Callable[[bool], None]) -> None:
    def run_clause(clause: cst.CompFor | None, is_filtered: bool) -> None:
        if clause is None:
            return produce(is_filtered)
        source = _source(m, clause.iter)
        for index, item in enumerate(source.members):
            assign(m, clause.target, item)
            answers = []
            for check in clause.ifs:
                answers.append(False if False in answers else operators.condition(m, check.test, "`if`"))
            is_sure = index < len(source.items) and None not in answers
            if False not in answers:
                with m.within(guesses=m.context.guesses if is_sure else m.guess()):
                    run_clause(clause.inner_for_in, is_filtered or None in answers)
        return None

    frame, outer = m.frame, m.frame.scope
    frame.scope = Scope(outer.module, "function", outer, m.context)
    try:
        run_clause(first, is_filtered=False)
    finally:
        frame.scope = outer
