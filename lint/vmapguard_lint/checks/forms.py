"""Calls and assignments whose written form, rather than their operands, says what they do to elements."""

import re

import libcst as cst

from vmapguard_lint.project.syntax import walk
from vmapguard_lint.tables import op_groups

_ELEMENTWISE_LOSS = re.compile("(mse|l1|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy.*")


def acts_as(spelling: str, call: cst.Call) -> str:
    """A function that always does what this one does with these arguments."""
    name = spelling.rpartition(".")[2]
    if name in ("view", "reshape"):
        sizes = [inner for arg in call.args for inner in walk(arg.value)]
        if any(isinstance(size, cst.Name) for size in sizes):
            return "torch.Tensor.view_as"  # It may be the shape that it has, or a dtype.
        if sum(isinstance(size, cst.Integer) for size in sizes) > 1:
            return "torch.Tensor.unsqueeze"
    if name == "einsum" and call.args:
        operands, arrow, result = (_text(call.args[0].value) or "").partition("->")
        if arrow and set(filter(str.isalpha, operands)) - set(result):
            return "torch.matmul"
    if _ELEMENTWISE_LOSS.fullmatch(name):
        given = (_text(arg.value) for arg in call.args if arg.keyword and arg.keyword.value == "reduction")
        reduction = next(given, "mean" if len(call.args) == 2 else None)
        return {"none": "torch.sub", "mean": "torch.mean", "sum": "torch.sum"}.get(reduction or "", "")
    return spelling


def makes_a_scalar(name: str, call: cst.Call) -> bool:
    """As `torch.tensor(0.5)` and `x.new_zeros(())` do."""
    match call.args[0].value if call.args else None:
        case cst.Tuple([]):
            return name in op_groups.FROM_SHAPE
        case cst.BaseNumber() | cst.UnaryOperation(expression=cst.BaseNumber()):
            return name in op_groups.FROM_NUMBER
    return False


def tests_for_no_elements(node: cst.Comparison) -> bool:
    """As `x.numel() == 0` does, which cannot change any element."""
    match node.left, node.comparisons:
        case cst.Call(cst.Attribute(attr=cst.Name("numel"))), [cst.ComparisonTarget(_, cst.Integer("0"))]:
            return True
    return False


def neighbours_read(target: cst.BaseExpression, source: cst.BaseExpression) -> list[cst.Subscript]:
    """The reads such as `y[i - 1]` in what is assigned to `out[i]`."""
    written = _names_used_as_index(target, offset=False)
    found = (node for node in walk(source) if isinstance(node, cst.Subscript)) if written else ()
    return [node for node in found if written & _names_used_as_index(node, offset=True)]


def _names_used_as_index(node: cst.BaseExpression, offset: bool) -> set[str]:
    names = set()
    for item in node.slice if isinstance(node, cst.Subscript) else ():
        match item.slice:
            case cst.Index(cst.Name(name)) if not offset:
                names.add(name)
            case cst.Index(
                cst.BinaryOperation(cst.Name(name), cst.Add() | cst.Subtract(), cst.Integer())
            ) if offset:
                names.add(name)
    return names


def _text(node: cst.BaseExpression) -> str | None:
    return node.raw_value if isinstance(node, cst.SimpleString) else None
