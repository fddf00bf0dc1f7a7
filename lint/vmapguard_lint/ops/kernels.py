"""Reads a kernel's body for whether it works element by element. What it cannot follow is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.syntax import statements_of, walk
from vmapguard_lint.ops import elements
from vmapguard_lint.ops.elements import CONSTANT, UNKNOWN, Elements, Kind, combined
from vmapguard_lint.ops.schemas import Schema
from vmapguard_lint.project.names import Names, Value
from vmapguard_lint.project.scopes import Function, Scope, parameters, passed

_MAX_CALLS = 100
_NUMBERS = (
    "float",
    "int",
    "bool",
    "str",
    "Scalar",
    "SymInt",
    "Number",
    "ScalarType",
    "dtype",
    "Device",
    "device",
)
_PURE_PYTHON = (
    "math.",
    *(f"builtins.{name}" for name in ("abs", "float", "int", "max", "min", "pow", "range")),
)
_ABOUT_TYPES = ("finfo", "iinfo", "promote_types", "result_type", "is_floating_point", "is_complex")

Variables = dict[str, Elements]


@dataclass
class _Reading:
    """What holds for a kernel together with its helpers."""

    names: Names
    catalog: Catalog
    calls_left: int = _MAX_CALLS
    is_all_aligned: bool = True
    computes: bool = False
    """Whether it does more than to copy."""

    def take_step(self) -> bool:
        """Into a helper or a constant. The budget cuts off recursion."""
        self.calls_left -= 1
        return self.calls_left >= 0


def read_kernel(kernel: Value, schema: Schema, names: Names, catalog: Catalog) -> Elements:
    """`ALIGNED` if it is evidently pointwise, and with a `cause` if it evidently is not."""
    assert isinstance(kernel.node, Function)
    own_names = [parameter.name.value for parameter in parameters(kernel.node)]
    if len(own_names) != len(schema.parameters):
        return UNKNOWN
    types = dict(zip(own_names, (p.type.removesuffix("?") for p in schema.parameters), strict=True))
    given = {name: _parameter(name, kind) for name, kind in types.items()}
    reading = _Reading(names, catalog)
    frame = _Frame(kernel.inner, dict(given), reading)
    mutated = [name for name, p in zip(own_names, schema.parameters, strict=True) if p.is_mutated]
    result = combined([frame.run(), *(frame.variables[name] for name in mutated)])
    if result.kind is not Kind.ALIGNED:
        return result
    uses_every_input = result.inputs == combined(list(given.values())).inputs
    is_plain = reading.is_all_aligned and reading.computes and UNKNOWN not in given.values()
    return result if is_plain and uses_every_input else UNKNOWN


def _parameter(name: str, kind: str) -> Elements:
    if kind == "Tensor":
        return Elements(Kind.ALIGNED, frozenset([name]))
    return CONSTANT if kind in _NUMBERS else UNKNOWN


class _Frame:
    def __init__(self, scope: Scope, variables: Variables, reading: _Reading) -> None:
        self.scope, self.variables, self.reading = scope, variables, reading
        self.results: list[Elements] = []

    def run(self) -> Elements:
        body = self.scope.node.body
        if isinstance(body, cst.BaseExpression):
            return self.value(body)
        assert isinstance(body, cst.BaseSuite)
        self.block(body)
        return combined(self.results)

    def block(self, suite: cst.BaseSuite) -> None:
        for statement in statements_of(suite.body):
            self.statement(statement)

    def statement(self, node: cst.CSTNode) -> None:
        match node:
            case cst.Return(value) if value:
                self.results.append(self.value(value))
            case cst.Assign(targets, value):
                assigned = self.value(value)
                for target in targets:
                    self.assign(target.target, assigned)
            case cst.AnnAssign(target, _, value) if value:
                self.assign(target, self.value(value))
            case cst.AugAssign(target, operator, value):
                self.assign(target, self.operation(node, operator, [target, value]))
            case cst.Expr(cst.Call(callee)) if self.reading.names.dotted(self.scope, callee).startswith(
                "torch._check"
            ):
                pass
            case cst.Expr(value):
                self.value(value)
            case cst.If():
                self.branches(node)
            case cst.With(_, body):
                self.block(body)
            case cst.For(target, source, body):
                self.value(source)
                self.assign(target, UNKNOWN)
                self.block(body)
                if self.reading.take_step():
                    self.block(body)
            case cst.Assert() | cst.Raise() | cst.Pass() | cst.Return() | cst.Import() | cst.ImportFrom():
                pass
            case cst.FunctionDef():
                pass
            case _:
                self.forget(node)

    def branches(self, node: cst.If) -> None:
        is_only_a_check = isinstance(statements_of(node.body.body)[-1], cst.Raise)
        if not is_only_a_check and self.value(node.test).kind is not Kind.CONSTANT:
            self.reading.is_all_aligned = False
        before = dict(self.variables)
        if not is_only_a_check:
            self.block(node.body)
        taken, self.variables = self.variables, before
        if isinstance(node.orelse, cst.If):
            self.branches(node.orelse)
        elif node.orelse:
            self.block(node.orelse.body)
        if not isinstance(statements_of(node.body.body)[-1], cst.Raise | cst.Return):
            for name, value in taken.items():
                self.variables[name] = combined([value, self.variables.get(name, CONSTANT)])

    def assign(self, target: cst.BaseExpression, value: Elements) -> None:
        match target:
            case cst.Name(name):
                self.variables[name] = value
            case cst.Tuple(items) | cst.List(items):
                for item in items:
                    self.assign(item.value, value)
            case cst.Subscript(cst.Name(name) as owner) if name in self.variables:
                indices = self.indices(target)
                written = combined([self.value(owner), value])
                if indices is not None and indices.kind is Kind.CONSTANT:
                    written = (
                        elements.mixed([written], self.spot(target))
                        if value.kind is not Kind.MOVED
                        else UNKNOWN
                    )
                elif indices is not None:
                    is_masked_fill = (
                        indices.kind is Kind.ALIGNED and value.kind is Kind.CONSTANT and self.is_mask(target)
                    )
                    written = combined([written, indices]) if is_masked_fill else UNKNOWN
                self.variables[name] = self.noted(written)
            case _:
                self.forget(target)

    def forget(self, node: cst.CSTNode) -> Elements:
        """For code that may do anything to the variables that it names."""
        for inner in walk(node):
            if isinstance(inner, cst.Name) and inner.value in self.variables:
                self.variables[inner.value] = UNKNOWN
        return self.noted(UNKNOWN)

    def noted(self, value: Elements) -> Elements:
        self.reading.is_all_aligned &= value.kind <= Kind.ALIGNED
        return value

    def spot(self, node: cst.CSTNode) -> Spot:
        return Spot(self.scope.module, node)

    def value(self, node: cst.BaseExpression) -> Elements:
        return self.noted(self._value(node))

    def values(self, nodes: Sequence[cst.BaseExpression]) -> list[Elements]:
        return [self.value(node) for node in nodes]

    def _value(self, node: cst.BaseExpression) -> Elements:
        match node:
            case cst.Name(name) if name in self.variables:
                return self.variables[name]
            case cst.BaseNumber() | cst.BaseString() | cst.Attribute(attr=cst.Name("dtype" | "device")):
                return CONSTANT
            case cst.Attribute(owner, cst.Name(name)) if self.is_computed(owner):
                return self.attribute(node, self.value(owner), name)
            case cst.Name() | cst.Attribute():
                return self.constant(node)
            case cst.BinaryOperation(left, operator, right):
                return self.operation(node, operator, [left, right])
            case cst.UnaryOperation(operator, operand):
                return self.operation(node, operator, [operand])
            case cst.Comparison(_, [cst.ComparisonTarget(cst.Is() | cst.IsNot())]):
                return CONSTANT
            case cst.Comparison(left, comparisons):
                return self.operation(
                    node, comparisons[0].operator, [left, *(c.comparator for c in comparisons)]
                )
            case cst.BooleanOperation(left, _, right):
                return combined(self.values([left, right]))
            case cst.IfExp(test, body, orelse):
                self.reading.is_all_aligned &= self.value(test).kind is Kind.CONSTANT
                return combined(self.values([body, orelse]))
            case cst.Tuple(items) | cst.List(items):
                return combined(self.values([item.value for item in items]))
            case cst.Subscript():
                return self.subscript(node)
            case cst.Call():
                return self.call(node)
        return UNKNOWN

    def is_computed(self, node: cst.BaseExpression) -> bool:
        while isinstance(node, cst.Attribute):
            node = node.value
        return not isinstance(node, cst.Name) or node.value in self.variables

    def constant(self, node: cst.BaseExpression) -> Elements:
        meaning = self.reading.names.meaning(self.scope, node)
        if isinstance(meaning, str):
            return CONSTANT if meaning.startswith(("builtins.", "math.", "torch.")) else UNKNOWN
        if not isinstance(meaning, Value) or not isinstance(meaning.node, cst.BaseExpression):
            return UNKNOWN
        if not self.reading.take_step():
            return UNKNOWN
        value = _Frame(meaning.scope, {}, self.reading).value(meaning.node)
        return value if value.kind is Kind.CONSTANT else UNKNOWN

    def attribute(self, node: cst.BaseExpression, owner: Elements, name: str) -> Elements:
        if name in ("T", "mT"):
            return elements.moved([owner], self.spot(node))
        keeps = owner.kind is Kind.CONSTANT or (
            owner.kind is Kind.MIXED and name in ("values", "indices", "real")
        )
        return owner if keeps else UNKNOWN

    def operation(
        self, node: cst.CSTNode, operator: cst.CSTNode, operands: list[cst.BaseExpression]
    ) -> Elements:
        values = self.values(operands)
        self.reading.computes |= any(value.inputs for value in values)
        if isinstance(operator, cst.MatrixMultiply | cst.MatrixMultiplyAssign):
            return self.noted(elements.mixed(values, self.spot(node)))
        return combined(values)

    def indices(self, node: cst.Subscript) -> Elements | None:
        """What the indices are made of, or None if they take everything, as `[...]` and `[:]` do."""
        parts: list[cst.BaseExpression | None] = []
        for item in node.slice:
            match item.slice:
                case cst.Slice(lower, upper, step):
                    parts += (lower, upper, step)
                case cst.Index(value) if not isinstance(value, cst.Ellipsis):
                    parts.append(value)
        return combined(self.values(list(filter(None, parts)))) if any(parts) else None

    def is_mask(self, node: cst.Subscript) -> bool:
        match node.slice:
            case [cst.SubscriptElement(cst.Index(cst.Comparison()))]:
                return True
        return False

    def subscript(self, node: cst.Subscript) -> Elements:
        owner, indices = self.value(node.value), self.indices(node)
        if indices is None or (owner.kind is Kind.CONSTANT and indices.kind is Kind.CONSTANT):
            return owner
        if indices.kind is Kind.UNKNOWN and not any(isinstance(item.slice, cst.Slice) for item in node.slice):
            return UNKNOWN
        grows = any(
            isinstance(inner, cst.Name) and inner.value == "None"
            for item in node.slice
            for inner in walk(item)
        )
        return elements.moved([owner], self.spot(node), Kind.GROWN if grows else Kind.MOVED)

    def call(self, node: cst.Call) -> Elements:
        args = [arg.value for arg in node.args if not (arg.keyword and arg.keyword.value == "out")]
        written = next((arg.value for arg in node.args if arg.keyword and arg.keyword.value == "out"), None)
        if isinstance(node.func, cst.Attribute) and self.is_computed(node.func.value):
            spelling, args = f"torch.Tensor.{node.func.attr.value}", [node.func.value, *args]
        else:
            spelling = self.reading.names.dotted(self.scope, node.func)
        if spelling.startswith(_PURE_PYTHON):
            operands = combined(self.values(args))
            return (
                operands if operands.kind is Kind.CONSTANT or spelling.endswith((".abs", ".pow")) else UNKNOWN
            )
        if not spelling.startswith("torch."):
            return self.helper(node)
        result = self.torch_call(node, spelling.removesuffix(".default"), self.values(args))
        if written := (args[0] if args and spelling.endswith("_") else written):
            self.write(written, result)
        return result

    def torch_call(self, node: cst.Call, spelling: str, operands: list[Elements]) -> Elements:
        name = spelling.rpartition(".")[2]
        if name in _ABOUT_TYPES:
            return CONSTANT
        if name in ("view", "reshape"):
            return self.reshaped(node, operands)
        self.reading.computes |= name not in elements.COPIES
        return elements.applied(spelling, operands, self.spot(node), self.reading.catalog)

    def reshaped(self, node: cst.Call, operands: list[Elements]) -> Elements:
        sizes = [inner for arg in node.args for inner in walk(arg.value)]
        if any(isinstance(size, cst.Attribute | cst.Name) for size in sizes):
            # The shape may be the one that it has, and a name may be a dtype.
            return operands[0] if operands[0].kind is Kind.MIXED and operands[0].inputs else UNKNOWN
        is_flat = sum(isinstance(size, cst.Integer) for size in sizes) == 1
        return elements.moved(operands[:1], self.spot(node), Kind.MOVED if is_flat else Kind.GROWN)

    def write(self, target: cst.BaseExpression, value: Elements) -> None:
        """For an operation in place, which may be the last of a chain of them."""
        while isinstance(target, cst.Call) and isinstance(target.func, cst.Attribute):
            if not target.func.attr.value.endswith("_"):
                return
            target = target.func.value
        if isinstance(target, cst.Name | cst.Subscript):
            self.assign(target, value)

    def helper(self, node: cst.Call) -> Elements:
        function = self.reading.names.function(self.scope, node.func)
        if function is None or not self.reading.take_step():
            self.values([arg.value for arg in node.args])
            return UNKNOWN
        assert isinstance(function.node, Function)
        declared = parameters(function.node)
        given = passed([parameter.name.value for parameter in declared], node.args)
        if given is None or any(parameter.star for parameter in declared):
            return UNKNOWN
        outside = _Frame(function.scope, {}, self.reading)
        variables = dict(self.variables) if function.scope is self.scope else {}
        for parameter in declared:
            name = parameter.name.value
            default = outside.value(parameter.default) if parameter.default else UNKNOWN
            variables[name] = self.value(given[name]) if name in given else default
        return _Frame(function.inner, variables, self.reading).run()
