"""Where interpretation starts: a module's top level, and each function in it that can lead to a transform.

Library code has no `main`. So whatever nothing in view calls is called with arguments that are not known.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import libcst as cst

from vmapguard_lint.events import Analysis, Spot
from vmapguard_lint.flow import given_starts, pytest_cases
from vmapguard_lint.flow.core.callables import Function, Partial, Transformed, Wrapped
from vmapguard_lint.flow.core.context import OUTSIDE
from vmapguard_lint.flow.core.copying import replace
from vmapguard_lint.flow.core.data import Dict, Seq, Tensor
from vmapguard_lint.flow.core.interpreter import Budget, Frame, Interpreter, OutOfBudget, Variables
from vmapguard_lint.flow.core.objects import Class, Environment, External, Instance, Invocation
from vmapguard_lint.flow.core.values import NUMBER, Unknown, Value
from vmapguard_lint.flow.models import layers, mapping
from vmapguard_lint.flow.python import functions, variables
from vmapguard_lint.flow.python.classes import some_instance
from vmapguard_lint.flow.python.evaluator import Evaluator
from vmapguard_lint.project import Module
from vmapguard_lint.project.outline import TRIGGER_WORDS, leading_to
from vmapguard_lint.project.starts import Start
from vmapguard_lint.project.syntax import dotted_name, positional_parameters, walk, words_in
from vmapguard_lint.rule import Context
from vmapguard_lint.tables import limits

_ENTRIES = {f"torch.func.{name}": name for name in ("vmap", "jacrev", "jacfwd", "hessian")}


@dataclass(frozen=True)
class _Item:
    """A function, or another statement outside any function."""

    node: cst.CSTNode
    classes: tuple[str, ...]
    """The names of the classes around it."""
    words: frozenset[str]
    decorators: tuple[cst.Decorator, ...] = ()
    """Of a function, and of the classes around it."""


def analyse(
    module: Module, context: Context, wrappers: Collection[str], trigger_names: Collection[str] | None
) -> Analysis:
    """Interpret the module's own code, and the rest of the project as far as that calls it.

    `wrappers` are the dotted names of functions to be taken for vmap. `trigger_names` are those through which
    the module can reach a transform; without them, any name may.
    """
    interp, everything = (
        Evaluator(context.project, context.catalog, wrappers),
        list(_items(module, module.tree, ())),
    )
    direct = leading_to(module.outline, TRIGGER_WORDS)
    given = words_in(module.tree) if trigger_names is None else {*TRIGGER_WORDS, *trigger_names}
    known = leading_to(module.outline, given)
    if items := _callers_first([item for item in everything if not known.isdisjoint(item.words)]):
        _explore(interp, module, items, direct, known)
    interp.consulted.update((module, i.node.name.value) for i in items if isinstance(i.node, cst.FunctionDef))
    if trigger_names is None:
        context.project.note_searched(module)
    return _analysis(interp)


def analyse_starts(
    module: Module, context: Context, wrappers: Collection[str], starts: Sequence[Start]
) -> Analysis:
    """Interpret the module's declared and recorded functions, each as if under its transforms."""
    interp = Evaluator(context.project, context.catalog, wrappers)
    context.project.note_searched(module)
    _run_root(interp, module, variables.module_scope, module)
    for start, nesting in given_starts.locate(module, starts):
        _run_root(interp, module, given_starts.run, start, nesting)
    return _analysis(interp)


def _run_root(
    interp: Interpreter,
    module: Module,
    work: Callable[..., object],
    *args: object,
    setup_calls: int = limits.SETUP_CALLS,
) -> None:
    scope = interp.scopes.get(module) or Environment(module, "module")
    interp.budget, noted = Budget(setup_calls), len(interp.sites)
    try:
        with interp.running(Frame(scope), OUTSIDE):
            work(interp, *args)
    except (OutOfBudget, RecursionError):
        for site in list(interp.sites.values())[noted:][-1:]:
            del interp.sites[site.spot.node]
            interp.note_site(site.spot, site.entry, False, "it takes more work than the analysis allows")


def _analysis(interp: Interpreter) -> Analysis:
    interp.project.note_functions(interp.consulted)
    sites = (
        replace(site, lost=tuple(interp.lost.get(node, {}).values())) for node, site in interp.sites.items()
    )
    return Analysis(tuple(interp.events.values()), tuple(sites))


def _items(
    module: Module, owner: cst.CSTNode, classes: tuple[str, ...], around: tuple[cst.Decorator, ...] = ()
) -> Iterator[_Item]:
    for node in reversed(list(walk(owner, skip=(cst.FunctionDef, cst.ClassDef, cst.BaseSmallStatement)))[1:]):
        if isinstance(node, cst.ClassDef):
            yield _Item(node, classes, frozenset().union(*map(words_in, node.bases)))
            yield from _items(module, node, (*classes, node.name.value), (*around, *node.decorators))
        elif isinstance(node, (cst.FunctionDef, cst.BaseSmallStatement)):
            yield _Item(node, classes, module.words_in(node), (*getattr(node, "decorators", ()), *around))


def _callers_first(items: list[_Item]) -> list[_Item]:
    """A function is best run by its callers, which know its arguments."""
    counts = Counter(word for item in items for word in item.words)

    def is_mentioned(item: _Item) -> bool:
        name = item.node.name.value if isinstance(item.node, cst.FunctionDef) else ""
        return counts[name] > 1 or name in ("forward", "__call__")  # Calling an instance mentions neither.

    return sorted(items, key=is_mentioned)


def _explore(
    interp: Interpreter, module: Module, items: list[_Item], direct: set[str], known: set[str]
) -> None:
    run = partial(_run_root, interp, module)
    run(variables.module_scope, module)
    in_vain, fruitful = Counter[str](), set[str]()
    for item in items:
        if isinstance(item.node, cst.FunctionDef):
            names = (item.words & known) - {item.node.name.value}
            is_hopeless = all(
                name not in fruitful and in_vain[name] > limits.MAX_VAIN_STEPS for name in names
            )
            if not is_hopeless or not TRIGGER_WORDS.isdisjoint(item.words):
                entries, is_direct = len(interp.site_of), not direct.isdisjoint(item.words)
                in_vain.update(dict.fromkeys(names, _run_function(interp, module, item, known, is_direct)))
                fruitful.update(names if len(interp.site_of) > entries else ())
        elif item.classes:
            run(_find_class, item.classes)
    for callee in islice(_uncalled_closures(interp, module, known), limits.MAX_UNCALLED_CLOSURES):
        run(_call_closure, callee)
    for item in items:
        if not item.words.isdisjoint(_ENTRIES.values()):
            run(_note_unreached, item.node)


def _run_function(interp: Interpreter, module: Module, item: _Item, known: set[str], is_direct: bool) -> int:
    """Once, or for a test once for each case while that leads to new code. It gives the number of steps."""
    cases: list[Variables | None] = []
    if isinstance(item.node, cst.FunctionDef) and pytest_cases.is_test(item.node):
        _run_root(interp, module, _find_cases, item, cases)
    setup_calls = limits.SETUP_CALLS if is_direct else limits.FEW_SETUP_CALLS
    patience = limits.MAX_FRUITLESS_STEPS if is_direct else limits.FEW_FRUITLESS_STEPS
    steps = fruitless = 0
    for case in cases or [None]:
        if steps > limits.MAX_STEPS or (fruitless > patience and not _has_new_function(case)):
            continue
        reached = len(interp.transformed)
        _run_root(interp, module, _call_definition, item, known, case, setup_calls=setup_calls)
        steps += interp.budget.steps
        fruitless = 0 if len(interp.transformed) > reached else fruitless + interp.budget.steps
    return steps


def _has_new_function(case: Variables | None) -> bool:
    given = (_innermost(value)[0] for value in (case or {}).values())
    return any(function and not function.was_called for function in given)


def _find_class(interp: Interpreter, path: tuple[str, ...]) -> Value:
    found = variables.load(interp, path[0], interp.frame.scope)
    for name in path[1:]:
        found = interp.attribute(found, name, interp.spot(interp.frame.scope.module.tree))
    return found


def _find_cases(interp: Interpreter, test: _Item, cases: list[Variables | None]) -> None:
    cls = _find_class(interp, test.classes) if test.classes else None
    with interp.running(Frame(cls.body if isinstance(cls, Class) else interp.frame.scope), OUTSIDE):
        cases += pytest_cases.cases(interp, test.decorators, interp.spot(test.node))


def _call_definition(interp: Interpreter, item: _Item, known: set[str], case: Variables | None) -> None:
    """`case` holds the arguments of a parametrized test."""
    node, classes = item.node, item.classes
    assert isinstance(node, cst.FunctionDef)
    cls = _find_class(interp, classes) if classes else None
    scope = cls.body if isinstance(cls, Class) else interp.frame.scope
    decorated = variables.load(interp, node.name.value, scope)
    if (node in interp.entered and case is None) or (
        node.decorators and not case and known.isdisjoint(words_in(node.body))
    ):
        return
    with interp.running(Frame(scope), OUTSIDE):
        function = functions.make_function(interp, node)
    decorators = {dotted_name(decorator.decorator) for decorator in node.decorators}
    receiver: list[Value] = []
    if isinstance(cls, Class) and "staticmethod" not in decorators:
        receiver = [cls if "classmethod" in decorators else some_instance(interp, cls, interp.spot(node))]
    if case is not None or node not in interp.entered:
        callee = Wrapped(function, decorated.changes) if isinstance(decorated, Wrapped) else function
        interp.use(interp.call(callee, _some_arguments(interp, function, receiver, interp.spot(node), case)))


def _uncalled_closures(
    interp: Interpreter, module: Module, known: set[str]
) -> Iterator[Function | Transformed]:
    """The module's closures and transformed functions that were only stored or returned, newest first."""
    seen = set()
    while interp.created:
        callee = interp.created.pop()
        if isinstance(callee, Transformed):
            place, held = callee.options.spot, [callee.function]
        else:
            place, held = Spot(callee.scope.module, callee.node), list(callee.scope.names.values())
        inner = [function for value in held if (function := _innermost(value)[0])]
        is_own = module in (place.module, *(function.scope.module for function in inner))
        key = (place.node, *(function.node for function in inner))
        if is_own and not callee.was_called and key not in seen:
            seen.add(key)
            if isinstance(callee, Transformed) or not known.isdisjoint(words_in(callee.node.body)):
                yield callee


def _call_closure(interp: Interpreter, callee: Function | Transformed) -> None:
    if isinstance(callee, Function):
        interp.call(callee, _some_arguments(interp, callee, [], Spot(callee.scope.module, callee.node)))
    else:
        interp.call(callee, _some_inputs(callee, *_innermost(callee)))


def _some_arguments(
    interp: Interpreter, function: Function, receiver: list[Value], spot: Spot, case: Variables | None = None
) -> Invocation:
    def some_value(param: cst.Param) -> Value:
        is_asked_for = case is not None and param.default is None
        given = (
            pytest_cases.argument(interp, param.name.value, known, receiver, spot) if is_asked_for else None
        )
        return given or _some_value(interp, function, param, spot)

    known = dict(case or {})
    params = function.node.params
    positional = positional_parameters(function.node)[len(receiver) :]
    keywords = {param.name.value: some_value(param) for param in params.kwonly_params}
    rest = Unknown() if isinstance(params.star_arg, cst.Param) else None
    return Invocation(
        spot, (*receiver, *map(some_value, positional)), keywords, rest, bool(params.star_kwarg)
    )


def _some_value(interp: Interpreter, function: Function, param: cst.Param, spot: Spot) -> Value:
    default = function.defaults.get(param.name.value)
    if isinstance(default, (Function, Transformed)):
        return default
    if param.annotation is None or default is not None or not dotted_name(param.annotation.annotation):
        return Unknown()
    with interp.running(Frame(function.scope), OUTSIDE):
        kind = interp.evaluate(param.annotation.annotation)
    if isinstance(kind, Class):
        return some_instance(interp, kind, spot)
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
    params = [] if function is None else positional_parameters(function.node)
    count = 1
    for param in params[bound + 1 :]:
        annotation = dotted_name(param.annotation.annotation) if param.annotation else ""
        if param.default is not None or not annotation.endswith("Tensor"):
            break
        count += 1
    return Invocation(spot, tuple(Unknown() for _ in range(count)), more_keywords=True)


def _note_unreached(interp: Interpreter, definition: cst.CSTNode) -> None:
    for node in () if isinstance(definition, cst.ClassDef) else walk(definition):
        name = dotted_name(node.func).rpartition(".")[2] if type(node) is cst.Call else ""
        if name in _ENTRIES.values() and isinstance(node, cst.Call) and node not in interp.sites:
            callee = interp.evaluate(node.func)
            if isinstance(callee, External) and callee.name in _ENTRIES:
                reason = "no path that was followed reaches it"
                interp.note_site(interp.spot(node), _ENTRIES[callee.name], False, reason)
