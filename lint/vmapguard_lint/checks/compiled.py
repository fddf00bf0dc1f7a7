"""Finds the functions that a module hands to `torch.compile`."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from vmapguard_lint.custom_ops.declarations import last_name, receiver
from vmapguard_lint.events import Spot
from vmapguard_lint.project import Module
from vmapguard_lint.project.code_scopes import Application, CodeScope, FunctionNode, top_scope
from vmapguard_lint.project.names import Bound, Meaning, Names


@dataclass(frozen=True)
class Compiled:
    spot: Spot
    function: Bound
    uses_inductor: bool


def compiled_in(module: Module, names: Names) -> Iterator[Compiled]:
    for call in top_scope(module).applications() if module.mentions("compile") else ():
        function = _entry(call.scope, _subject(call, names), names)
        backend = call.argument(None, "backend")
        backend_name = names.text(call.scope, backend) if backend else "inductor"
        # Only these two are known to functionalize the graph, which is where writes get lost.
        if function and backend_name in ("inductor", "aot_eager") and not call.argument(None, "disable"):
            yield Compiled(Spot(module, call.node), function, backend_name == "inductor")


def method(scope: CodeScope, callee: cst.BaseExpression, names: Names) -> Bound | None:
    """What `self.name` means in a method."""
    match callee, scope.parent:
        case cst.Attribute(cst.Name("self"), cst.Name(name)), CodeScope(node=cst.ClassDef()) as owner:
            return names.function(owner, cst.Name(name)) if name in owner.bindings else None
    return None


def _subject(call: Application, names: Names) -> cst.CSTNode | None:
    kind = last_name(call)
    if kind == "partial" and names.dotted(call.scope, call.argument(0)) == "torch.compile":
        return call.subject
    if kind != "compile":
        return None
    callee = names.dotted(call.scope, call.callee)
    if callee == "torch.compile":
        return call.argument(0, "model") or call.subject
    return None if callee else receiver(call)


def _entry(scope: CodeScope, subject: cst.CSTNode | None, names: Names) -> Bound | None:
    """The function itself, or the `forward` of a module."""
    if isinstance(subject, cst.Attribute) and (own := method(scope, subject, names)):
        return own
    meaning: Meaning = names.meaning(scope, subject)
    if isinstance(meaning, Bound) and isinstance(meaning.node, cst.Call):
        meaning = names.meaning(meaning.scope, meaning.node.func)
        if isinstance(meaning, Bound) and isinstance(meaning.node, cst.ClassDef):
            return (
                names.function(meaning.inner, cst.Name("forward"))
                if "forward" in meaning.inner.bindings
                else None
            )
        return None
    return meaning if isinstance(meaning, Bound) and isinstance(meaning.node, FunctionNode) else None
