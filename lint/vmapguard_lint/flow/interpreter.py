"""Ties each kind of node to its meaning."""

from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from vmapguard_lint.flow.containers import extend
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.machine import Machine, OutOfBudget
from vmapguard_lint.flow.objects import Invocation
from vmapguard_lint.flow.protocols import items_of
from vmapguard_lint.flow.python import (
    assignments,
    attributes,
    branches,
    calls,
    classes,
    functions,
    literals,
    loops,
    names,
    operators,
    subscripts,
    with_blocks,
)
from vmapguard_lint.flow.values import FALSE, NONE, TRUE, Const, Seq, Value

MAX_STEPS = 40_000
"""Expressions evaluated for one root."""
_KEYWORDS = {"None": NONE, "True": TRUE, "False": FALSE}


class Interpreter(Machine):
    def evaluate(self, node: cst.BaseExpression) -> Value:
        self.budget.steps += 1
        if self.budget.steps > MAX_STEPS:
            raise OutOfBudget
        meaning = _EXPRESSIONS.get(type(node))
        return self.unknown() if meaning is None else meaning(self, node)

    def execute(self, statements: Sequence[cst.CSTNode]) -> bool:
        for statement in statements:
            meaning = _STATEMENTS.get(type(statement))
            if meaning is not None and meaning(self, statement) is False:
                return False
        return True

    def call(self, callee: Value, call: Invocation) -> Value:
        return calls.call(self, callee, call)

    def attribute(self, owner: Value, name: str, spot: Spot) -> Value:
        return attributes.read(self, owner, name, spot)

    def set_attribute(self, owner: Value, name: str, value: Value, spot: Spot) -> None:
        attributes.write(self, owner, name, value, spot)

    def operate(self, name: str, left: Value, right: Value, spot: Spot) -> Value:
        if name == "getitem":
            return subscripts.get_item(self, left, right, spot)
        operation = operators.compare if name in operators.COMPARISONS.values() else operators.binary
        return operation(self, name, left, right, spot)


def _walrus(m: Machine, node: cst.NamedExpr) -> Value:
    value = m.evaluate(node.value)
    assignments.assign(m, node.target, value)
    return value


def _yield(m: Machine, node: cst.Yield) -> Value:
    """A generator is run to its end at once."""
    spot, frame = m.spot(node), m.frame
    if frame.at_yield is not None and not isinstance(node.value, cst.From):
        frame.at_yield(NONE if node.value is None else m.evaluate(node.value))
        return NONE
    frame.yields = frame.yields or Seq("iterator", [], None, frame.scope.born)
    if isinstance(node.value, cst.From):
        extend(m, frame.yields, items_of(m, m.evaluate(node.value.item), spot), spot)
    else:
        extend(m, frame.yields, Seq("list", [NONE if node.value is None else m.evaluate(node.value)]), spot)
    return m.unknown()


def _return(m: Machine, node: cst.Return) -> bool:
    m.frame.returns.append((NONE if node.value is None else m.evaluate(node.value), m.spot(node)))
    return False


def _assert(m: Machine, node: cst.Assert) -> bool:
    return operators.condition(m, node.test, "`assert`") is not False


_EXPRESSIONS: dict[type, Callable[[Machine, Any], Value]] = {
    cst.Name: lambda m, node: _KEYWORDS.get(node.value) or names.load(m, node.value, m.frame.scope),
    cst.Attribute: lambda m, node: attributes.read(m, m.evaluate(node.value), node.attr.value, m.spot(node)),
    cst.Call: calls.evaluate_call,
    cst.Subscript: subscripts.read,
    cst.Lambda: functions.make_function,
    cst.NamedExpr: _walrus,
    cst.Yield: _yield,
    cst.Await: lambda m, node: m.evaluate(node.expression),
    cst.Ellipsis: lambda m, node: Const(...),
    cst.SimpleString: literals.string,
    cst.ConcatenatedString: literals.joined_strings,
    cst.FormattedString: literals.formatted_string,
    cst.Dict: literals.dictionary,
    cst.DictComp: loops.dict_comprehension,
    cst.BinaryOperation: operators.binary_operation,
    cst.BooleanOperation: operators.boolean_operation,
    cst.UnaryOperation: operators.unary_operation,
    cst.Comparison: operators.comparison,
    cst.IfExp: operators.conditional,
    **dict.fromkeys((cst.Integer, cst.Float, cst.Imaginary), literals.number),
    **dict.fromkeys((cst.Tuple, cst.List, cst.Set), literals.sequence),
    **dict.fromkeys((cst.ListComp, cst.SetComp, cst.GeneratorExp), loops.sequence_comprehension),
}

# Each gives False if the next statement cannot be reached.
_STATEMENTS: dict[type, Callable[[Machine, Any], object]] = {
    cst.SimpleStatementLine: lambda m, node: m.execute(node.body),
    cst.Expr: lambda m, node: m.evaluate(node.value),
    cst.Assign: assignments.run_assign,
    cst.AnnAssign: assignments.run_annotated,
    cst.AugAssign: assignments.run_augmented,
    cst.Del: assignments.run_del,
    cst.Return: _return,
    cst.Raise: lambda m, node: False,
    cst.Assert: _assert,
    cst.Import: names.run_import,
    cst.ImportFrom: names.run_import_from,
    cst.FunctionDef: functions.run_definition,
    cst.ClassDef: classes.run_definition,
    cst.If: branches.run_if,
    cst.Match: branches.run_match,
    cst.With: with_blocks.run_with,
    cst.For: loops.run_for,
    cst.While: loops.run_while,
    **dict.fromkeys((cst.Try, cst.TryStar), branches.run_try),
    **dict.fromkeys((cst.Break, cst.Continue), loops.leave),
    **dict.fromkeys((cst.Global, cst.Nonlocal), names.declare),
}
