"""`with`, and context managers as decorators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import libcst as cst

from vmapguard_lint.flow.hierarchy import find_member
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import GeneratorManager, Instance, Invocation, Manager, Native, Wrapped
from vmapguard_lint.flow.protocols import special_method
from vmapguard_lint.flow.python import functions
from vmapguard_lint.flow.python.assignments import assign
from vmapguard_lint.flow.values import NONE, Value

_Result = TypeVar("_Result")


def run_with(m: Machine, node: cst.With) -> bool:
    return _enter(m, node.items, node.body.body)


def decorate(m: Machine, manager: GeneratorManager, function: Value) -> Value:
    return Wrapped(Native(lambda call: _around(m, manager, lambda _: m.call(function, call))), {})


def _enter(m: Machine, items: Sequence[cst.WithItem], body: Sequence[cst.CSTNode]) -> bool:
    if not items:
        return m.execute(body)
    item, spot = items[0], m.spot(items[0].item)

    def inside(entered: Value) -> bool:
        if item.asname is not None:
            assign(m, item.asname.name, entered)
        return _enter(m, items[1:], body)

    manager = m.evaluate(item.item)
    if isinstance(manager, GeneratorManager):
        return _around(m, manager, inside)
    if isinstance(manager, Manager):
        with m.within(**manager.changes):
            return inside(m.unknown()) or "errors_caught" in manager.changes
    goes_on = inside(special_method(m, manager, "__enter__", spot) or m.unknown())
    if isinstance(manager, Instance) and find_member(manager.cls, "__exit__"):
        m.call_method(manager, "__exit__", Invocation(spot, (NONE, NONE, NONE)))
    return goes_on


def _around(m: Machine, manager: GeneratorManager, block: Callable[[Value], _Result]) -> _Result:
    """Run the block once: at the first `yield` that the generator reaches, or else after it."""
    frame, outer = m.frame, m.context
    ends: list[tuple[_Result, tuple[object, ...]]] = []

    def at_yield(entered: Value) -> None:
        if not ends:
            with m.running(
                frame, replace(m.context, levels=outer.levels, chain=outer.chain, guesses=outer.guesses)
            ):
                ends.append((block(entered), m.context.guesses))

    functions.call(m, manager.function, manager.call, at_yield)
    at_yield(m.unknown())
    result, guesses = ends[0]
    m.context = replace(m.context, guesses=guesses)
    return result
