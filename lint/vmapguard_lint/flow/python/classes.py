"""Defining the project's classes, and making their instances."""

from functools import partial

import libcst as cst

from vmapguard_lint.flow import library
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.hierarchy import all_fields, external_bases, find_member, is_fully_known
from vmapguard_lint.flow.library import dataclass_fields
from vmapguard_lint.flow.machine import Frame, Machine
from vmapguard_lint.flow.objects import Class, External, Instance, Invocation, Scope
from vmapguard_lint.flow.python.functions import bind_definition, decorate
from vmapguard_lint.flow.python.names import dotted_name
from vmapguard_lint.flow.values import Const, Seq, Value
from vmapguard_lint.project.syntax import statements_of


def run_definition(m: Machine, node: cst.ClassDef) -> None:
    bind_definition(m, node, partial(_define, m, node))


def instantiate(m: Machine, cls: Class, call: Invocation) -> Value:
    bases = external_bases(cls)
    if "typing.NamedTuple" in bases:
        return Seq("tuple", list(dataclass_fields.given_to(m, cls, call).values()), None, m.context, cls)
    if "typing.TypedDict" in bases:
        return m.call(External("builtins.dict"), call)
    if _is_enum(cls):
        return _member_with(m, cls, call.get(0))
    if find_member(cls, "__new__") and not find_member(cls, "__init__"):
        return m.unknown()
    instance = Instance(cls, m.context)
    if find_member(cls, "__init__"):
        m.call_method(instance, "__init__", call)
        return instance
    # A constructor that cannot be seen, as in attrs and pydantic, overwrites the defaults.
    for name in all_fields(cls):
        if name in call.keywords or call.positional or not call.is_complete:
            instance.attributes[name] = call.keywords.get(name) or m.unknown()
    if is_fully_known(cls):
        m.call(library.member(m, instance, "__init__", call.spot), call)
    return instance


def _is_enum(cls: Class) -> bool:
    return any(base.startswith("enum.") for base in external_bases(cls))


def _member_with(m: Machine, cls: Class, value: Value) -> Value:
    """A member of an enum is known by its value."""
    return value if isinstance(value, Const) and value in cls.body.names.values() else m.unknown()


def _define(m: Machine, node: cst.ClassDef) -> Value:
    body = Scope(m.frame.scope.module, "class", m.frame.scope, m.context)
    cls = Class(
        node.name.value, Spot(body.module, node.name), body, [m.evaluate(base.value) for base in node.bases]
    )
    _read_fields(cls, node)
    with m.running(Frame(body, caller=m.frame), m.context):
        m.execute(node.body.body)
    if _is_enum(cls):
        _number_members(cls, node)
    # A class decorator all but always returns the class, though it may have registered it somewhere.
    cls.is_altered = decorate(m, node.decorators, cls) is not cls or bool(node.keywords)
    return cls


def _number_members(cls: Class, node: cst.ClassDef) -> None:
    """Give `auto()` its values, in an enum that has no others."""
    members = [s for s in statements_of(node.body.body) if isinstance(s, cst.Assign)]
    are_automatic = all(
        isinstance(s.value, cst.Call) and dotted_name(s.value.func) in ("auto", "enum.auto") for s in members
    )
    base = external_bases(cls)
    if (
        are_automatic
        and base in (["enum.Enum"], ["enum.IntEnum"], ["enum.StrEnum"])
        and not find_member(cls, "_generate_next_value_")
    ):
        for number, member in enumerate(members, 1):
            name = dotted_name(member.targets[0].target)
            cls.body.names[name] = Const(name.lower() if base == ["enum.StrEnum"] else number)


def _read_fields(cls: Class, node: cst.ClassDef) -> None:
    is_past_marker = False
    for statement in statements_of(node.body.body):
        if isinstance(statement, cst.AnnAssign) and isinstance(statement.target, cst.Name):
            name, annotation = statement.target.value, statement.annotation.annotation
            kind = dotted_name(
                annotation.value if isinstance(annotation, cst.Subscript) else annotation
            ).rpartition(".")[2]
            is_past_marker |= kind == "KW_ONLY"
            if kind not in ("ClassVar", "KW_ONLY"):
                cls.fields.append(name)
            if kind == "InitVar":
                cls.init_variables.add(name)
            if is_past_marker or _takes_no_position(statement.value):
                cls.keyword_fields.add(name)


def _takes_no_position(default: cst.BaseExpression | None) -> bool:
    options = default.args if isinstance(default, cst.Call) else ()
    spelt = {(option.keyword.value, dotted_name(option.value)) for option in options if option.keyword}
    return not spelt.isdisjoint({("init", "False"), ("kw_only", "True")})
