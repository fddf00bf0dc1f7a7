"""Variables, imports and the top level of modules."""

from collections.abc import Callable
from functools import partial

import libcst as cst

from vmapguard_lint.events import Escape, Spot
from vmapguard_lint.flow.core.context import OUTSIDE
from vmapguard_lint.flow.core.interpreter import Frame, Interpreter
from vmapguard_lint.flow.core.objects import Environment, External, Lazy, Namespace, Native, force
from vmapguard_lint.flow.core.values import TEXT, UNKNOWN, Unknown, Value
from vmapguard_lint.flow.models import externals, transforms
from vmapguard_lint.project import Module


def load(interp: Interpreter, name: str, scope: Environment) -> Value:
    for owner in scope.declared.get(name, scope).chain():
        if name in owner.names:
            return force(owner.names[name])
        if owner.stars and (found := _from_stars(interp, owner, name, set())) is not None:
            return found
    return externals.builtin(name) or interp.unknown()


def store(interp: Interpreter, name: str, value: Value, spot: Spot) -> None:
    scope = interp.frame.scope
    if name in scope.declared:
        scope = scope.declared[name]
        value = interp.stored(
            value, scope.created_in, Escape(spot=spot, place=f"the outer variable `{name}`")
        )
        value = interp.overwritten(scope.created_in, scope.names.get(name), value)
    elif scope.kind == "module" and (dotted := f"{scope.module.name}.{name}") in interp.wrappers:
        value = Native(partial(transforms.apply_declared_wrapper, interp, dotted))
    scope.names[name] = value


def declare(interp: Interpreter, node: cst.Global | cst.Nonlocal) -> None:
    *inner, outermost = interp.frame.scope.chain()
    for name in (item.name.value for item in node.names):
        owners = (s for s in inner[1:] if name in s.names and isinstance(node, cst.Nonlocal))
        interp.frame.scope.declared[name] = next(owners, outermost)


def later(interp: Interpreter, compute: Callable[[], Value]) -> Lazy:
    """A value that is computed in the present scope, outside any transform, when it is first read."""
    scope = interp.frame.scope

    def run() -> Value:
        with interp.running(Frame(scope), OUTSIDE):
            return compute()

    return Lazy(run)


def module_scope(interp: Interpreter, module: Module) -> Environment:
    """The module's variables. Its top level runs on first use; in an import cycle it is seen half done."""
    if module not in interp.scopes:
        scope = interp.scopes[module] = Environment(module, "module", names={"__name__": TEXT})
        with interp.running(Frame(scope), OUTSIDE):
            interp.execute(module.tree.body)
    return interp.scopes[module]


def member(interp: Interpreter, owner: Value, name: str) -> Value:
    """`owner.name`, where `owner` is a module."""
    if isinstance(owner, External):
        return externals.external(interp, f"{owner.name}.{name}")
    if not isinstance(owner, Namespace):
        return UNKNOWN
    scope = module_scope(interp, owner.module)
    found = force(scope.names[name]) if name in scope.names else _from_stars(interp, scope, name, set())
    submodule = interp.project.submodule(owner.module, name)
    # In `from . import name`, the package's own variable is the one being resolved.
    if submodule is not None and (found is None or isinstance(found, Unknown)):
        return Namespace(submodule)
    return found or UNKNOWN


def run_import(interp: Interpreter, node: cst.Import) -> None:
    importer = interp.frame.scope.module
    for alias in node.names:
        path = dotted_name(alias.name) if alias.asname else dotted_name(alias.name).partition(".")[0]
        name = dotted_name(alias.asname.name) if alias.asname else path
        interp.frame.scope.names[name] = Lazy(partial(_find_module, interp, path, importer, 0))


def run_import_from(interp: Interpreter, node: cst.ImportFrom) -> None:
    scope = interp.frame.scope
    path = dotted_name(node.module) if node.module else ""
    source = Lazy(partial(_find_module, interp, path, scope.module, len(node.relative)))
    if isinstance(node.names, cst.ImportStar):
        scope.stars.insert(0, source)
        return

    def imported(name: str) -> Value:
        return member(interp, source.force(), name)

    for alias in node.names:
        name = dotted_name(alias.name)
        scope.names[dotted_name(alias.asname.name) if alias.asname else name] = Lazy(partial(imported, name))


def dotted_name(node: cst.CSTNode) -> str:
    """`a.b.c` as text, and an empty string for any other expression."""
    if isinstance(node, cst.Attribute):
        return f"{owner}.{node.attr.value}" if (owner := dotted_name(node.value)) else ""
    return node.value if isinstance(node, cst.Name) else ""


def _find_module(interp: Interpreter, path: str, importer: Module, level: int) -> Value:
    if level or not externals.is_modelled_package(path):
        found = interp.project.load(path, importer, level)
        if found is not None:
            return Namespace(found)
    return UNKNOWN if level else externals.external(interp, path)


def _from_stars(interp: Interpreter, scope: Environment, name: str, seen: set[Environment]) -> Value | None:
    seen.add(scope)
    for source in map(force, scope.stars if not name.startswith("_") else ()):
        if isinstance(source, External) and externals.exports(interp, source.name, name):
            return member(interp, source, name)
        if isinstance(source, Namespace) and (other := module_scope(interp, source.module)) not in seen:
            found = (
                force(other.names[name]) if name in other.names else _from_stars(interp, other, name, seen)
            )
            if found is not None:
                return found
    return None
