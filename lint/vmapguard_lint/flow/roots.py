"""Where interpretation starts: a module's top level, and each function in it that can lead to a transform.

Library code has no `main`. So whatever nothing in view calls is called with arguments that are not known.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice

import libcst as cst

from vmapguard_lint.flow import TRIGGER_WORDS, outline
from vmapguard_lint.flow.context import OUTSIDE
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.library import layers, mapping, unresolved
from vmapguard_lint.flow.machine import Budget, Frame, Machine, OutOfBudget
from vmapguard_lint.flow.objects import (
    Class,
    External,
    Function,
    Instance,
    Invocation,
    Partial,
    Scope,
    Transformed,
    Wrapped,
)
from vmapguard_lint.flow.python import functions, names
from vmapguard_lint.flow.values import NUMBER, UNKNOWN, Dict, Seq, Tensor, Unknown, Value
from vmapguard_lint.project import Module
from vmapguard_lint.project.syntax import walk

DETOURS = 200
FEW_DETOURS = 24  # For a function that only mentions what may lead to a transform in another file.
MAX_LEFTOVERS = 400
_ENTRIES = {f"torch.func.{name}": name for name in ("vmap", "jacrev", "jacfwd", "hessian")}


def explore(m: Machine, module: Module, leads: Collection[str] | None) -> None:
    everything = outline.items_of(module.tree)
    direct = outline.widened(everything, TRIGGER_WORDS)
    known = outline.widened(everything, outline.words(module.tree) if leads is None else leads)
    items = outline.callers_first([item for item in everything if not known.isdisjoint(item.mentions)])
    if not items:
        return
    _run_root(m, Scope(module, "module"), partial(names.module_scope, m, module))
    scope = m.scopes[module]
    for item in items:
        if isinstance(item.node, cst.FunctionDef):
            detours = FEW_DETOURS if direct.isdisjoint(item.mentions) else DETOURS
            _run_root(m, scope, partial(_call_definition, m, item.node, item.classes, known), detours)
        elif item.classes:
            _run_root(m, scope, partial(_find_class, m, item.classes))
    for callee in islice(_leftovers(m, module, known), MAX_LEFTOVERS):
        _run_root(m, scope, partial(_call_leftover, m, callee))
    for item in items:
        _run_root(m, scope, partial(_note_unreached, m, item.node))


def _run_root(m: Machine, scope: Scope, work: Callable[[], object], detours: int = DETOURS) -> None:
    m.budget, noted = Budget(detours), set(m.sites)
    try:
        with m.running(Frame(scope), OUTSIDE):
            work()
    except (OutOfBudget, RecursionError):
        for site in [site for node, site in m.sites.items() if node not in noted][-1:]:
            del m.sites[site.spot.node]
            m.note_site(site.spot, site.entry, False, "it takes more work than the analysis allows")


def _find_class(m: Machine, path: tuple[str, ...]) -> Value:
    found = names.load(m, path[0], m.frame.scope)
    for name in path[1:]:
        found = m.attribute(found, name, m.spot(m.frame.scope.module.tree))
    return found


def _call_definition(m: Machine, node: cst.FunctionDef, classes: tuple[str, ...], leads: set[str]) -> None:
    cls = _find_class(m, classes) if classes else None
    scope = cls.body if isinstance(cls, Class) else m.frame.scope
    decorated = names.load(m, node.name.value, scope)
    if node in m.entered or (node.decorators and leads.isdisjoint(outline.words(node.body))):
        return
    with m.running(Frame(scope), OUTSIDE):
        function = functions.make_function(m, node)
    decorators = {names.dotted_name(decorator.decorator) for decorator in node.decorators}
    receiver: list[Value] = []
    if isinstance(cls, Class) and "staticmethod" not in decorators:
        receiver = [cls if "classmethod" in decorators else _some_instance(m, cls, m.spot(node))]
    if node not in m.entered:
        callee = Wrapped(function, decorated.changes) if isinstance(decorated, Wrapped) else function
        m.use(m.call(callee, _some_arguments(m, function, receiver, m.spot(node))))


def _leftovers(m: Machine, module: Module, leads: set[str]) -> Iterator[Function | Transformed]:
    """The module's closures and transformed functions that were only stored or returned, newest first."""
    seen = set()
    while m.created:
        callee = m.created.pop()
        if isinstance(callee, Transformed):
            place, held = callee.options.spot, [callee.function]
        else:
            place, held = Spot(callee.scope.module, callee.node), list(callee.scope.names.values())
        inner = [function for value in held if (function := _innermost(value)[0])]
        is_own = module in (place.module, *(function.scope.module for function in inner))
        key = (place.node, *(function.node for function in inner))
        if is_own and not callee.was_called and key not in seen:
            seen.add(key)
            if isinstance(callee, Transformed) or not leads.isdisjoint(outline.words(callee.node.body)):
                yield callee


def _call_leftover(m: Machine, callee: Function | Transformed) -> None:
    if isinstance(callee, Function):
        m.call(callee, _some_arguments(m, callee, [], Spot(callee.scope.module, callee.node)))
    else:
        m.call(callee, _some_inputs(callee, *_innermost(callee)))


def _some_instance(m: Machine, cls: Class, spot: Spot) -> Value:
    """An instance at any time of its life: built as `__init__` builds it, but with no flag or mode known."""
    instance = m.call(cls, Invocation(spot, rest=UNKNOWN, more_keywords=True))
    unresolved.forget_state(instance)
    return instance


def _some_arguments(m: Machine, function: Function, receiver: list[Value], spot: Spot) -> Invocation:
    params = function.node.params
    positional = [*params.posonly_params, *params.params][len(receiver) :]
    return Invocation(
        spot,
        (*receiver, *(_some_value(m, function, param, spot) for param in positional)),
        {param.name.value: _some_value(m, function, param, spot) for param in params.kwonly_params},
        Unknown() if isinstance(params.star_arg, cst.Param) else None,
        params.star_kwarg is not None,
    )


def _some_value(m: Machine, function: Function, param: cst.Param, spot: Spot) -> Value:
    default = function.defaults.get(param.name.value)
    if isinstance(default, (Function, Transformed)):
        return default
    if param.annotation is None or default is not None or not names.dotted_name(param.annotation.annotation):
        return Unknown()
    with m.running(Frame(function.scope), OUTSIDE):
        kind = m.evaluate(param.annotation.annotation)
    if isinstance(kind, Class):
        return _some_instance(m, kind, spot)
    if kind == External(layers.MODULE):
        return Instance(External(layers.MODULE))
    if kind in (External("builtins.int"), External("builtins.float")):
        return NUMBER
    return Tensor() if kind == External("torch.Tensor") else Unknown()


def _innermost(callee: Value) -> tuple[Function | None, int]:
    """The function under any transforms and partials, and how many of its parameters those fill."""
    bound = 0
    while isinstance(callee, (Transformed, Partial, Wrapped)):
        bound += len(callee.bound.positional) if isinstance(callee, Partial) else 0
        callee = callee.function
    return (callee if isinstance(callee, Function) else None), bound


def _some_inputs(callee: Transformed, function: Function | None, bound: int) -> Invocation:
    """Arguments for a transformed function. Those after the first may be keywords, which are not mapped."""
    spot, in_dims = callee.options.spot, mapping.in_dims_of(callee)
    if "vmap" in callee.entry and isinstance(in_dims, (Seq, Dict)):
        return Invocation(spot, rest=Unknown(), more_keywords=True)
    params = [] if function is None else [*function.node.params.posonly_params, *function.node.params.params]
    count = 1
    for param in params[bound + 1 :]:
        annotation = names.dotted_name(param.annotation.annotation) if param.annotation else ""
        if param.default is not None or not annotation.endswith("Tensor"):
            break
        count += 1
    return Invocation(spot, tuple(Unknown() for _ in range(count)), more_keywords=True)


def _note_unreached(m: Machine, definition: cst.CSTNode) -> None:
    for node in () if isinstance(definition, cst.ClassDef) else walk(definition):
        if (
            type(node) is cst.Call
            and node not in m.sites
            and names.dotted_name(node.func).rpartition(".")[2] in _ENTRIES.values()
        ):
            callee = m.evaluate(node.func)
            if isinstance(callee, External) and callee.name in _ENTRIES:
                m.note_site(
                    m.spot(node), _ENTRIES[callee.name], False, "no path that was followed reaches it"
                )
