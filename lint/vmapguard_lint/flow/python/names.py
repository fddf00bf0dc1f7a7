"""Variables, imports and the top level of modules."""

from collections.abc import Callable
from functools import partial

import libcst as cst

from vmapguard_lint.flow import library
from vmapguard_lint.flow.context import OUTSIDE
from vmapguard_lint.flow.events import Escape, Spot
from vmapguard_lint.flow.machine import Frame, Machine
from vmapguard_lint.flow.objects import External, Lazy, Namespace, Native, Scope, force
from vmapguard_lint.flow.values import TEXT, UNKNOWN, Unknown, Value
from vmapguard_lint.project import Module


def load(m: Machine, name: str, scope: Scope) -> Value:
    for owner in scope.declared.get(name, scope).chain():
        if name in owner.names:
            return force(owner.names[name])
        if owner.stars and (found := _from_stars(m, owner, name, set())) is not None:
            return found
    return library.builtin(name) or m.unknown()


def store(m: Machine, name: str, value: Value, spot: Spot) -> None:
    scope = m.frame.scope
    if name in scope.declared:
        scope = scope.declared[name]
        value = m.stored(value, scope.born, Escape(spot=spot, place=f"the outer variable `{name}`"))
        value = m.overwritten(scope.born, scope.names.get(name), value)
    elif scope.kind == "module" and (dotted := f"{scope.module.name}.{name}") in m.wrappers:
        value = Native(partial(library.apply_declared_wrapper, m, dotted))
    scope.names[name] = value


def declare(m: Machine, node: cst.Global | cst.Nonlocal) -> None:
    *inner, outermost = m.frame.scope.chain()
    for name in (item.name.value for item in node.names):
        owners = (s for s in inner[1:] if name in s.names and isinstance(node, cst.Nonlocal))
        m.frame.scope.declared[name] = next(owners, outermost)


def later(m: Machine, compute: Callable[[], Value]) -> Lazy:
    """A value that is computed in the present scope, outside any transform, when it is first read."""
    scope = m.frame.scope

    def run() -> Value:
        with m.running(Frame(scope), OUTSIDE):
            return compute()

    return Lazy(run)


def module_scope(m: Machine, module: Module) -> Scope:
    """The module's variables. Its top level runs on first use; in an import cycle it is seen half done."""
    if module not in m.scopes:
        scope = m.scopes[module] = Scope(module, "module", names={"__name__": TEXT})
        with m.running(Frame(scope), OUTSIDE):
            m.execute(module.tree.body)
    return m.scopes[module]


def member(m: Machine, owner: Value, name: str) -> Value:
    """`owner.name`, where `owner` is a module."""
    if isinstance(owner, External):
        return library.external(m, f"{owner.name}.{name}")
    if not isinstance(owner, Namespace):
        return UNKNOWN
    scope = module_scope(m, owner.module)
    found = force(scope.names[name]) if name in scope.names else _from_stars(m, scope, name, set())
    submodule = m.project.submodule(owner.module, name)
    # In `from . import name`, the package's own variable is the one being resolved.
    if submodule is not None and (found is None or isinstance(found, Unknown)):
        return Namespace(submodule)
    return found or UNKNOWN


def run_import(m: Machine, node: cst.Import) -> None:
    importer = m.frame.scope.module
    for alias in node.names:
        path = dotted_name(alias.name) if alias.asname else dotted_name(alias.name).partition(".")[0]
        name = dotted_name(alias.asname.name) if alias.asname else path
        m.frame.scope.names[name] = Lazy(partial(_find_module, m, path, importer, 0))


def run_import_from(m: Machine, node: cst.ImportFrom) -> None:
    scope = m.frame.scope
    path = dotted_name(node.module) if node.module else ""
    source = Lazy(partial(_find_module, m, path, scope.module, len(node.relative)))
    if isinstance(node.names, cst.ImportStar):
        scope.stars.insert(0, source)
        return

    def imported(name: str) -> Value:
        return member(m, source.force(), name)

    for alias in node.names:
        name = dotted_name(alias.name)
        scope.names[dotted_name(alias.asname.name) if alias.asname else name] = Lazy(partial(imported, name))


def dotted_name(node: cst.CSTNode) -> str:
    """`a.b.c` as text, and an empty string for any other expression."""
    if isinstance(node, cst.Attribute):
        return f"{owner}.{node.attr.value}" if (owner := dotted_name(node.value)) else ""
    return node.value if isinstance(node, cst.Name) else ""


def _find_module(m: Machine, path: str, importer: Module, level: int) -> Value:
    if level or not library.is_modelled_package(path):
        found = m.project.load(path, importer, level)
        if found is not None:
            return Namespace(found)
    return UNKNOWN if level else library.external(m, path)


def _from_stars(m: Machine, scope: Scope, name: str, seen: set[Scope]) -> Value | None:
    seen.add(scope)
    for source in map(force, scope.stars if not name.startswith("_") else ()):
        if isinstance(source, External) and library.exports(m, source.name, name):
            return member(m, source, name)
        if isinstance(source, Namespace) and (other := module_scope(m, source.module)) not in seen:
            found = force(other.names[name]) if name in other.names else _from_stars(m, other, name, seen)
            if found is not None:
                return found
    return None
