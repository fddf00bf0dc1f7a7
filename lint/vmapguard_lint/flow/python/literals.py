"""Expressions that spell out their value."""

import libcst as cst

from vmapguard_lint.flow.containers import concatenate, set_item
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Invocation
from vmapguard_lint.flow.protocols import items_of, read_on_host
from vmapguard_lint.flow.values import NUMBER, TEXT, Const, Dict, Seq, Tensor, Value

_LONGEST_LITERAL = 200


def number(_: Machine, node: cst.Integer | cst.Float | cst.Imaginary) -> Value:
    return Const(node.evaluated_value) if len(node.value) < _LONGEST_LITERAL else NUMBER


def string(_: Machine, node: cst.SimpleString) -> Value:
    is_plain = len(node.value) < _LONGEST_LITERAL and "\\" not in node.value and "b" not in node.prefix
    return Const(node.raw_value) if is_plain else TEXT


def joined_strings(m: Machine, node: cst.ConcatenatedString) -> Value:
    m.evaluate(node.left)
    m.evaluate(node.right)
    return TEXT


def formatted_string(m: Machine, node: cst.FormattedString) -> Value:
    parts = [_formatted_part(m, part) for part in node.parts]
    whole = "".join(part or "" for part in parts)
    return Const(whole) if None not in parts and len(whole) < _LONGEST_LITERAL else TEXT


def _formatted_part(m: Machine, part: cst.BaseFormattedStringContent) -> str | None:
    if isinstance(part, cst.FormattedStringText):
        return None if any(escape in part.value for escape in "\\{}") else part.value
    assert isinstance(part, cst.FormattedStringExpression)
    value = m.evaluate(part.expression)
    # Tensor.__format__ calls item() on a scalar, and takes a format spec for no other tensor.
    as_text = part.conversion is not None or (part.equal is not None and not part.format_spec)
    if isinstance(value, Tensor) and not as_text and (part.format_spec or value.rank == 0):
        read_on_host(m, value, m.spot(part.expression), "an f-string")
    is_plain = not (as_text or part.format_spec)
    return (
        str(value.value)
        if is_plain and isinstance(value, Const) and type(value.value) in (str, int)
        else None
    )


def sequence(m: Machine, node: cst.Tuple | cst.List | cst.Set) -> Value:
    result = Seq("tuple", [], None, m.context)
    if not isinstance(node, cst.Tuple):
        result.kind = "list" if isinstance(node, cst.List) else "set"
    for element in node.elements:
        value = m.evaluate(element.value)
        is_starred = isinstance(element, cst.StarredElement)
        concatenate(result, items_of(m, value, m.spot(element)) if is_starred else Seq("tuple", [value]))
    return result


def dictionary(m: Machine, node: cst.Dict) -> Value:
    result, spot = Dict({}, None, m.context), m.spot(node)
    for element in node.elements:
        if isinstance(element, cst.DictElement):
            set_item(m, result, m.evaluate(element.key), m.evaluate(element.value), spot)
        else:
            m.call_method(result, "update", Invocation(spot, (m.evaluate(element.value),)))
    return result
