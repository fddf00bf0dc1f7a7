"""Defining and running the project's functions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import libcst as cst

from vmapguard_lint.flow import TRIGGER_WORDS
from vmapguard_lint.flow.context import Context
from vmapguard_lint.flow.events import Spot, Step
from vmapguard_lint.flow.lattice import join_all, map_leaves, possible_levels, sure_levels, vague
from vmapguard_lint.flow.library import custom_ops, unresolved
from vmapguard_lint.flow.machine import Frame, Machine
from vmapguard_lint.flow.objects import Function, Invocation, Partial, Scope, Transformed, Wrapped
from vmapguard_lint.flow.outline import words
from vmapguard_lint.flow.python import names
from vmapguard_lint.flow.values import NONE, Const, Data, Dict, Plain, Seq, Tensor, Value
from vmapguard_lint.project.syntax import statements_of

MAX_DEPTH = 48
MAX_LEVELS = 8
SPARE_DETOURS = 40  # For calls that are given a function.
MAX_DETOUR_GUESSES = 3
MAX_RECURSION = 3
MAX_LIKE_CALLS = 12  # Further calls of a function with like arguments reuse the last result.
MAX_CALLS = 150
_CALLABLES = (Function, Partial, Transformed, Wrapped)


def run_definition(m: Machine, node: cst.FunctionDef) -> None:
    bind_definition(m, node, partial(_define, m, node))


def bind_definition(m: Machine, node: cst.FunctionDef | cst.ClassDef, define: Callable[[], Value]) -> None:
    """Outside functions a definition waits until it is needed, unless it puts itself in a registry."""
    called = (d.decorator.func if isinstance(d.decorator, cst.Call) else d.decorator for d in node.decorators)
    is_due = m.frame.scope.kind == "function" or any("register" in names.dotted_name(f) for f in called)
    # `@name.setter` reads the property that this definition replaces.
    is_due |= any(names.dotted_name(d.decorator) == f"{node.name.value}.setter" for d in node.decorators)
    names.store(m, node.name.value, define() if is_due else names.later(m, define), m.spot(node))


def make_function(m: Machine, node: cst.FunctionDef | cst.Lambda) -> Function:
    scope = m.frame.scope
    defaults = {p.name.value: m.evaluate(p.default) for p in named_parameters(node) if p.default is not None}
    name = node.name.value if isinstance(node, cst.FunctionDef) else "lambda"
    if scope.kind == "class" and scope.parent is not None:
        return Function(node, name, scope.parent, defaults, owner=scope)
    function = Function(node, name, scope, defaults)
    if scope.kind == "function" and not m.context.levels:
        m.created.append(function)
    return function


def decorate(m: Machine, decorators: Sequence[cst.Decorator], value: Value) -> Value:
    for decorator in reversed(decorators):
        value = m.call(m.evaluate(decorator.decorator), Invocation(m.spot(decorator.decorator), (value,)))
    return value


def named_parameters(node: cst.FunctionDef | cst.Lambda) -> list[cst.Param]:
    return [*node.params.posonly_params, *node.params.params, *node.params.kwonly_params]


def call(
    m: Machine, function: Function, call: Invocation, at_yield: Callable[[Value], None] | None = None
) -> Value:
    stack = [frame.function.node for frame in m.frame.stack() if frame.function is not None]
    likeness = (function, *map(_likeness, call.values))
    used = m.budget.calls
    used.update((likeness, function.node))
    if used[likeness] > MAX_LIKE_CALLS and likeness in m.budget.results:
        m.last_returns = []
        return map_leaves(lambda leaf: leaf, m.budget.results[likeness])
    is_spent = (
        len(stack) >= MAX_DEPTH
        or len(m.context.levels) > MAX_LEVELS
        or stack.count(function.node) >= MAX_RECURSION
        or used[function.node] > MAX_CALLS
    )
    if is_spent or not _is_worth_following(m, function, call, stack):
        return unresolved.call(m, call, may_change_arguments=True)
    is_remembered = function.is_cached and function.was_called and not possible_levels(*call.values)
    context = replace(m.context, levels=()) if is_remembered else m.context
    result = _run(m, function, call, context, at_yield)
    if used[likeness] >= MAX_LIKE_CALLS:
        m.budget.results[likeness] = map_leaves(vague, result)
    return result


def _has_trigger(m: Machine, function: Function) -> bool:
    if function.node not in m.has_trigger:
        m.has_trigger[function.node] = not words(function.node).isdisjoint(TRIGGER_WORDS)
    return m.has_trigger[function.node]


def _is_worth_following(
    m: Machine, function: Function, call: Invocation, stack: Sequence[cst.CSTNode]
) -> bool:
    """Outside any transform, a call that does not lead to one matters only for what it builds."""
    if m.context.levels or not stack or _has_trigger(m, function):
        return True
    may_be_wrapper = any(isinstance(value, _CALLABLES) for value in call.values)
    if not may_be_wrapper and (len(m.context.guesses) > MAX_DETOUR_GUESSES or function.node in stack):
        return False
    m.budget.detours_left -= 1
    return m.budget.detours_left + SPARE_DETOURS * may_be_wrapper >= 0


def _define(m: Machine, node: cst.FunctionDef) -> Value:
    function = make_function(m, node)
    is_op = any(
        custom_ops.is_definer(m.evaluate(d.decorator.func))
        for d in node.decorators
        if isinstance(d.decorator, cst.Call)
    )
    return (custom_ops.defined_by(m, node) if is_op else None) or decorate(m, node.decorators, function)


def _likeness(value: Value) -> object:
    if isinstance(value, (Data, Const, Plain, Seq, Dict)):
        return type(value), sure_levels(value)
    return value


def _run(
    m: Machine,
    function: Function,
    call: Invocation,
    context: Context,
    at_yield: Callable[[Value], None] | None,
) -> Value:
    node = function.node
    if context.levels and call.spot is not m.entry_call:
        context = replace(context, chain=(*context.chain, Step(call.spot, f"calls `{function.name}`")))
    scope = Scope(function.scope.module, "function", function.scope, context)
    frame = Frame(scope, function, next(iter(call.positional), None), m.frame, call.spot, at_yield=at_yield)
    m.entered.add(node)
    function.was_called = True
    with m.running(frame, context):
        scope.names = _bind(m, function, call)
        if isinstance(node, cst.Lambda):
            frame.returns.append((m.evaluate(node.body), m.spot(node.body)))
            falls_off = False
        else:
            falls_off = m.execute(node.body.body)
    m.last_returns = frame.returns
    if frame.yields is not None or getattr(node, "asynchronous", None):
        m.last_returns = []
        return frame.yields or m.unknown()
    results = [value for value, _ in frame.returns] + [NONE] * (falls_off and not _is_placeholder(function))
    return join_all(results) if results else m.unknown()


def _is_placeholder(function: Function) -> bool:
    """A method that does nothing, as an abstract one or a protocol's, stands for those that override it."""
    if function.owner is None or isinstance(function.node, cst.Lambda):
        return False
    return all(
        isinstance(part, cst.Pass)
        or (isinstance(part, cst.Expr) and isinstance(part.value, (cst.Ellipsis, cst.SimpleString)))
        for part in statements_of(function.node.body.body)
    )


def _bind(m: Machine, function: Function, call: Invocation) -> dict[str, Value]:
    params = function.node.params
    positional = [*params.posonly_params, *params.params]
    bound: dict[str, Value] = {}
    for index, param in enumerate(named_parameters(function.node)):
        name, position = param.name.value, index if index < len(positional) else None
        value = call.get(position, name, default=function.defaults.get(name, m.unknown()))
        is_passed = name in call.keywords or index < min(len(call.positional), len(positional))
        if not is_passed and not call.is_complete:
            value = call.rest if call.rest and position is not None and not param.default else m.unknown()
        bound[name] = _named(value, param, call, m.spot(param.name))
    if isinstance(params.star_arg, cst.Param):
        extra = list(call.positional[len(positional) :])
        bound[params.star_arg.name.value] = Seq("tuple", extra, call.rest, m.context)
    if params.star_kwarg is not None:
        entries: dict[Hashable, Value] = {k: v for k, v in call.keywords.items() if k not in bound}
        rest = m.unknown() if call.more_keywords else None
        bound[params.star_kwarg.name.value] = Dict(entries, rest, m.context)
    return bound


def _named(value: Value, param: cst.Param, call: Invocation, spot: Spot) -> Value:
    """A tensor that this very call maps takes its origin, and perhaps its type, from the parameter."""
    if not isinstance(value, Tensor):
        return value
    if value.origin is not None and value.origin.spot is call.spot:
        value = replace(value, origin=Step(spot, f"`{param.name.value}` is batched"))
    if (
        value.opaque
        and param.annotation
        and names.dotted_name(param.annotation.annotation).endswith("Tensor")
    ):
        value = replace(value, opaque=False)
    return value
