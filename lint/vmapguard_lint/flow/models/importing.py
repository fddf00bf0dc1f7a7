"""Modules that are looked up by a name: `import_module`, `__import__`, `sys.modules` and `globals()`."""

from typing import Any

from vmapguard_lint.flow.core.data import Dict
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.objects import Environment, External, Invocation, Namespace
from vmapguard_lint.flow.core.values import NONE, Const, Value, text
from vmapguard_lint.flow.models.declaring import model
from vmapguard_lint.project.imports import Imported

LOADED = External("sys.modules")


def named(interp: Interpreter, name: str | None) -> Value:
    if not name or not all(part.isidentifier() for part in name.split(".")):
        return interp.unknown()
    # `__name__` is often handed to a helper, from where an import would not find its module.
    running = [frame.scope.module for frame in interp.frame.stack()]
    found = next((module for module in running if module.name == name), None)
    source = found or Imported(name).source(interp.project, running[0])
    return External(source) if isinstance(source, str) else Namespace(source)


@model("importlib", "import_module")
@model("pytest", "importorskip")
def _import_module(interp: Interpreter, call: Invocation) -> Value:
    name, package = text(call.get(0, "name", "modname")) or "", text(call.get(1, "package"))
    if level := len(name) - len(name.lstrip(".")):
        name = f"{package.rsplit('.', level - 1)[0]}.{name[level:]}".rstrip(".") if package else ""
    return named(interp, name)


@model("builtins", "__import__")
def _import(interp: Interpreter, call: Invocation) -> Value:
    name = text(call.get(0, "name"))
    is_top = call.get(3, "fromlist", default=NONE) == NONE
    if name is None or call.get(4, "level", default=Const(0)) != Const(0):
        return interp.unknown()
    return named(interp, name.partition(".")[0] if is_top else name)


@model(LOADED.name, "get")
def _get_loaded(interp: Interpreter, call: Invocation) -> Value:
    return named(interp, text(call.get(0)))


@model("builtins", "globals")
def _globals(interp: Interpreter, _: Invocation) -> Value:
    *_inner, scope = interp.frame.scope.chain()
    return as_dict(interp, scope)


def as_dict(interp: Interpreter, scope: Environment) -> Dict:
    """The variables of a module or a class. Its own imports stay unresolved until they are read."""
    entries: dict[Any, Value] = scope.names
    return Dict(entries, interp.unknown(), scope.created_in)
