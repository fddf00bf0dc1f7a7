"""Defining the project's classes, and making their instances."""

from functools import partial

import libcst as cst

from vmapguard_lint.flow import library
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.hierarchy import all_fields, external_bases, find_member, is_fully_known, lineage
from vmapguard_lint.flow.machine import Frame, Machine
from vmapguard_lint.flow.objects import Class, Instance, Invocation, Native, Scope
from vmapguard_lint.flow.python.functions import bind_definition, decorate
from vmapguard_lint.flow.values import Seq, Value
from vmapguard_lint.project.syntax import statements_of


def run_definition(m: Machine, node: cst.ClassDef) -> None:
    bind_definition(m, node, partial(_define, m, node))


def instantiate(m: Machine, cls: Class, call: Invocation) -> Value:
    if "typing.NamedTuple" in external_bases(cls):
        return Seq("tuple", list(_field_values(m, cls, call).values()), None, m.context, cls)
    is_made_by_new = find_member(cls, "__new__") and not find_member(cls, "__init__")
    if is_made_by_new or any(base.startswith("enum.") for base in external_bases(cls)):
        return m.unknown()
    instance = Instance(cls, m.context)
    if (
        any(isinstance(c, Class) and c.is_dataclass for c in lineage(cls))
        and "__init__" not in cls.body.names
    ):
        instance.attributes = _field_values(m, cls, call)
        if find_member(cls, "__post_init__"):
            m.call_method(instance, "__post_init__", call.given())
    elif find_member(cls, "__init__"):
        m.call_method(instance, "__init__", call)
    elif is_fully_known(cls):
        m.call(library.member(m, instance, "__init__", call.spot), call)
    return instance


def _define(m: Machine, node: cst.ClassDef) -> Value:
    body = Scope(m.frame.scope.module, "class", m.frame.scope, m.context)
    cls = Class(
        node.name.value, Spot(body.module, node.name), body, [m.evaluate(base.value) for base in node.bases]
    )
    annotated = (s.target for s in statements_of(node.body.body) if isinstance(s, cst.AnnAssign))
    cls.fields = [target.value for target in annotated if isinstance(target, cst.Name)]
    with m.running(Frame(body, caller=m.frame), m.context):
        m.execute(node.body.body)
    # A class decorator all but always returns the class, though it may have registered it somewhere.
    cls.is_altered = decorate(m, node.decorators, cls) is not cls or bool(node.keywords)
    return cls


def _field_values(m: Machine, cls: Class, call: Invocation) -> dict[str, Value]:
    values = {}
    for index, name in enumerate(all_fields(cls)):
        default = find_member(cls, name) or m.unknown()
        value = call.get(index, name, default=default) if call.is_complete else call.get(index, name)
        is_factory = value is default and isinstance(value, Native)  # From `dataclasses.field`.
        values[name] = m.call(value, call.given()) if is_factory else value
    return values
