"""Classes whose annotations are the parameters of their constructor: dataclasses and named tuples."""

from functools import partial

from vmapguard_lint.flow.core.data import Dict
from vmapguard_lint.flow.core.hierarchy import all_fields, find_member, own_classes
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.objects import Class, Instance, Invocation, Native, Wrapped
from vmapguard_lint.flow.core.values import NONE, Const, NonTensor, Value
from vmapguard_lint.flow.models.declaring import model


def given_to(interp: Interpreter, cls: Class, call: Invocation) -> dict[str, Value]:
    """The value of each field after this call of the constructor."""
    fields = all_fields(cls)
    by_keyword = {name for c in own_classes(cls) for name in c.keyword_fields}
    positional = [name for name in fields if name not in by_keyword]
    values = {}
    for name in fields:
        index = None if name in by_keyword else positional.index(name)
        default = find_member(cls, name) or interp.unknown()
        value = call.get(index, name, default=default) if call.is_complete else call.get(index, name)
        is_factory = value is default and isinstance(value, Native)  # From `dataclasses.field`.
        values[name] = interp.call(value, call.given()) if is_factory else value
    return values


@model("dataclasses", "dataclass")
def _dataclass(interp: Interpreter, given: Invocation) -> Value:
    cls = given.get(0, default=NONE)
    if isinstance(cls, Class):
        cls.is_dataclass = True
        cls.body.names.setdefault("__init__", Wrapped(Native(partial(_initialise, interp, cls)), {}))
    return Native(partial(_dataclass, interp)) if cls == NONE else cls


def _initialise(interp: Interpreter, cls: Class, call: Invocation) -> Value:
    instance, values = call.get(0), given_to(interp, cls, call.without(1))
    if isinstance(instance, Instance):
        instance.attributes.update(values)
        if find_member(instance.cls, "__post_init__"):
            passed = {name for c in own_classes(cls) for name in c.init_variables}
            interp.call_method(
                instance, "__post_init__", call.given(*(values[n] for n in values if n in passed))
            )
    return NONE


@model("dataclasses", "field")
def _field(interp: Interpreter, given: Invocation) -> Value:
    factory = given.get(None, "default_factory")
    return given.keywords.get("default") or Native(lambda then: interp.call(factory, then))


@model("dataclasses", "replace")
def _replace(interp: Interpreter, given: Invocation) -> Value:
    old = given.get(0)
    if not isinstance(old, Instance) or given.more_keywords:
        return interp.unknown()
    return Instance(old.cls, interp.context, old.attributes | given.keywords)


@model("dataclasses", "asdict")
def _as_dict(interp: Interpreter, given: Invocation) -> Value:
    """It copies and converts what the fields hold, so only Python's own scalars stay known."""
    source = given.get(0)
    if not isinstance(source, Instance) or not isinstance(source.cls, Class):
        return interp.unknown()
    held = {name: source.attributes.get(name) for name in all_fields(source.cls)}
    return Dict(
        {n: v if isinstance(v, (Const, NonTensor)) else interp.unknown() for n, v in held.items()},
        None,
        interp.context,
    )
