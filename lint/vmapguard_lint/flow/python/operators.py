"""Arithmetic, comparisons and tests for truth."""

import operator
from collections.abc import Callable
from typing import Any

import libcst as cst

from vmapguard_lint.flow.containers import MAX_ITEMS, concatenate
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.hierarchy import find_member
from vmapguard_lint.flow.identity import as_key, is_equal, is_known_class, is_same
from vmapguard_lint.flow.lattice import join, join_all, leaves, possible_levels, vague
from vmapguard_lint.flow.library import tensors
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Class, External, Instance, Invocation
from vmapguard_lint.flow.protocols import read_on_host, special_method, truth
from vmapguard_lint.flow.values import (
    ARRAY,
    NUMBER,
    OTHER,
    TEXT,
    Const,
    Dict,
    Plain,
    Seq,
    Tensor,
    Unknown,
    Value,
    flag,
    integer,
    is_batched,
    text,
)

_ARITHMETIC = {
    "Add": "add", "Subtract": "sub", "Multiply": "mul", "Divide": "truediv", "FloorDivide": "floordiv",
    "Modulo": "mod", "Power": "pow", "MatrixMultiply": "matmul", "LeftShift": "lshift",
    "RightShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor",
}  # fmt: skip
BINARY = {getattr(cst, node): name for node, name in _ARITHMETIC.items()}
AUGMENTED = {getattr(cst, f"{node}Assign"): name for node, name in _ARITHMETIC.items()}
COMPARISONS = {
    cst.LessThan: "lt", cst.LessThanEqual: "le", cst.GreaterThan: "gt", cst.GreaterThanEqual: "ge",
    cst.Equal: "eq", cst.NotEqual: "ne", cst.Is: "is", cst.IsNot: "is not", cst.In: "in", cst.NotIn: "not in",
}  # fmt: skip
_UNARY = {cst.Minus: "neg", cst.Plus: "pos", cst.BitInvert: "invert"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_LARGEST_FOLDED = 2**32
_LARGEST_EXPONENT = 64


def condition(
    m: Machine, node: cst.BaseExpression, construct: str, statement: cst.If | None = None
) -> bool | None:
    """Evaluate a condition. None means that it can go either way."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
        answer = condition(m, node.expression, construct, statement)
        return None if answer is None else not answer
    if not isinstance(node, cst.BooleanOperation):
        return truth(m, m.evaluate(node), m.spot(node), construct, statement)
    decisive = isinstance(node.operator, cst.Or)
    left = condition(m, node.left, construct, statement)
    if left is decisive:
        return left
    right = condition(m, node.right, construct, statement)
    return right if left is not None or right is decisive else None


def boolean_operation(m: Machine, node: cst.BooleanOperation) -> Value:
    decisive = isinstance(node.operator, cst.Or)
    left = m.evaluate(node.left)
    answer = truth(m, left, m.spot(node.left), "`or`" if decisive else "`and`")
    if answer is not None:
        return left if answer is decisive else m.evaluate(node.right)
    with m.within(guesses=m.guess()):
        right = m.evaluate(node.right)
    return m.unknown() if is_batched(left) else join(left, right)


def conditional(m: Machine, node: cst.IfExp) -> Value:
    answer = condition(m, node.test, "`if`")
    if answer is not None:
        return m.evaluate(node.body if answer else node.orelse)
    with m.within(guesses=m.guess()):
        return join(m.evaluate(node.body), m.evaluate(node.orelse))


def unary_operation(m: Machine, node: cst.UnaryOperation) -> Value:
    if isinstance(node.operator, cst.Not):
        answer = condition(m, node.expression, "`not`")
        return flag(None if answer is None else not answer)
    name, operand = _UNARY[type(node.operator)], m.evaluate(node.expression)
    if isinstance(operand, Tensor):
        return tensors.call(m, f"torch.Tensor.__{name}__", Invocation(m.spot(node), (operand,)))
    if isinstance(operand, Const):
        return _fold(getattr(operator, name), operand.value)
    if isinstance(operand, (Plain, Unknown)):
        return operand
    return special_method(m, operand, f"__{name}__", m.spot(node)) or m.unknown()


def binary_operation(m: Machine, node: cst.BinaryOperation) -> Value:
    return binary(m, BINARY[type(node.operator)], m.evaluate(node.left), m.evaluate(node.right), m.spot(node))


def binary(m: Machine, name: str, left: Value, right: Value, spot: Spot) -> Value:
    if vague(left) == TEXT:
        return _text_operation(m, name, left, right, spot)
    if name == "or" and _is_type(right) and _is_type(left):
        return Seq("tuple", [*leaves(left), *leaves(right)])  # To `isinstance`, a union of types is the same.
    if isinstance(left, (Seq, Dict)) or isinstance(right, (Seq, Dict)):
        return _container_operation(m, name, left, right, spot)
    for owner, other, method in ((left, right, f"__{name}__"), (right, left, f"__r{name}__")):
        if isinstance(owner, Instance):
            known = find_member(owner.cls, method)
            return m.call_method(owner, method, Invocation(spot, (other,))) if known else m.unknown()
    if right == ARRAY and read_on_host(m, left, spot, "arithmetic with a numpy array"):
        return m.unknown()
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return _tensor_operation(m, f"__{name}__", f"__r{name}__", left, right, spot)
    if isinstance(left, Const) and isinstance(right, Const):
        if name in ("pow", "lshift") and (integer(right) or 0) > _LARGEST_EXPONENT:
            return NUMBER
        return _fold(getattr(operator, f"__{name}__"), left.value, right.value)
    result = _python_result(left, right)
    return OTHER if name == "matmul" and result == ARRAY else result  # Two vectors give a scalar.


def comparison(m: Machine, node: cst.Comparison) -> Value:
    left, spot = m.evaluate(node.left), m.spot(node)
    results: list[Value] = []
    for link in node.comparisons:
        if results and truth(m, results[-1], spot, "a chained comparison") is False:
            break
        right = m.evaluate(link.comparator)
        results.append(compare(m, COMPARISONS[type(link.operator)], left, right, spot))
        left = right
    return join_all(results)


def compare(m: Machine, name: str, left: Value, right: Value, spot: Spot) -> Value:
    if name not in _MIRRORED:
        answer = is_same(left, right) if name.startswith("is") else _contains(m, right, left, spot)
        return flag(None if answer is None else answer != ("not" in name))
    if isinstance(left, Const) and isinstance(right, Const):
        return _fold(getattr(operator, name), left.value, right.value)
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Tensor):
            # Equality with None or a string is plain False, and a pytree's keys may be strings.
            is_numeric = isinstance(other, Tensor) or vague(other) == NUMBER
            if is_numeric or name not in ("eq", "ne") or (isinstance(other, Unknown) and not one.opaque):
                return _tensor_operation(m, f"__{name}__", f"__{_MIRRORED[name]}__", left, right, spot)
    if name in ("eq", "ne") and (answer := is_equal(left, right)) is not None:
        return Const(answer == (name == "eq"))
    return _python_result(left, right)


def _is_type(value: Value) -> bool:
    if isinstance(value, Seq):
        return (
            value.kind == "tuple"
            and bool(value.items)
            and all(isinstance(item, (Class, External)) for item in value.items)
        )
    return isinstance(value, Class) or is_known_class(value)


def _tensor_operation(m: Machine, method: str, mirrored: str, left: Value, right: Value, spot: Spot) -> Value:
    if TEXT in (vague(left), vague(right)):
        return TEXT
    if isinstance(left, Tensor):
        return tensors.call(m, f"torch.Tensor.{method}", Invocation(spot, (left, right)))
    return tensors.call(m, f"torch.Tensor.{mirrored}", Invocation(spot, (right, left)))


def _fold(function: Callable[..., Any], *operands: Any) -> Value:
    try:
        if function is operator.mul and any(isinstance(operand, str) for operand in operands):
            return TEXT
        result = function(*operands)
        return Const(result) if abs(result) <= _LARGEST_FOLDED else NUMBER
    except (ArithmeticError, TypeError, ValueError):
        return OTHER


def _python_result(left: Value, right: Value) -> Value:
    kinds = (vague(left), vague(right))
    if all(isinstance(kind, Plain) for kind in kinds):
        return ARRAY if ARRAY in kinds else NUMBER if kinds == (NUMBER, NUMBER) else OTHER
    return Unknown(maybe=possible_levels(left, right))


def _text_operation(m: Machine, name: str, left: Value, right: Value, spot: Spot) -> Value:
    template, tail = text(left), text(right)
    if name == "add" and template is not None and tail is not None and len(template + tail) < 256:
        return Const(template + tail)
    if name == "mod" and template is not None and "%s" not in template and "%r" not in template:
        for value in right.members if isinstance(right, Seq) else [right]:
            read_on_host(m, value, spot, "`%` formatting")
    return TEXT


def _container_operation(m: Machine, name: str, left: Value, right: Value, spot: Spot) -> Value:
    if isinstance(left, Dict) and name == "or":
        merged = Dict(dict(left.entries), left.rest, m.context)
        m.call_method(merged, "update", Invocation(spot, (right,)))
        return merged
    if isinstance(left, Seq) and name == "add":
        joined = Seq(left.kind, list(left.items), left.rest, m.context)
        concatenate(joined, right if isinstance(right, Seq) else Seq("list", [], m.unknown()))
        return joined
    sequence, count = (left, integer(right)) if isinstance(left, Seq) else (right, integer(left))
    if not isinstance(sequence, Seq) or name != "mul":
        return m.unknown()
    for factor in (left, right):
        read_on_host(m, factor, spot, "repeating a sequence")
    if count is not None and sequence.rest is None and count * len(sequence.items) <= MAX_ITEMS:
        return Seq(sequence.kind, sequence.items * max(count, 0), None, m.context)
    return Seq(sequence.kind, [], join_all(sequence.members), m.context)


def _contains(m: Machine, container: Value, item: Value, spot: Spot) -> bool | None:
    if isinstance(container, Tensor) and not container.opaque and vague(item) != TEXT:
        for side in (container, item):
            read_on_host(m, side, spot, "`in`")
    elif isinstance(container, Dict) and isinstance(key := as_key(item), Const):
        return key.value in container.entries or (False if container.rest is None else None)
    elif (whole := text(container)) is not None and (part := text(item)) is not None:
        return part in whole
    elif isinstance(container, Seq):
        answers = {is_equal(item, member) for member in container.items}
        if True in answers or (None not in answers and container.rest is None):
            return True in answers
        if container.kind != "set" and any(vague(member) == NUMBER for member in container.members):
            truth(m, item, spot, "`in`")
    return None
