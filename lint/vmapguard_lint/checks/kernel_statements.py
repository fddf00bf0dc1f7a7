"""Reads a kernel's statements for whether it works element by element. What it cannot follow is unknown."""

import libcst as cst

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.checks import forms
from vmapguard_lint.checks.elements import CONSTANT, UNKNOWN, Elements, Kind, combined, mixed
from vmapguard_lint.checks.kernel_expressions import Expressions, Reading
from vmapguard_lint.custom_ops.schemas import Schema
from vmapguard_lint.events import Spot
from vmapguard_lint.project.code_scopes import CodeScope
from vmapguard_lint.project.names import Bound, Names
from vmapguard_lint.project.syntax import statements_of, walk

_NUMBERS = ("float", "int", "bool", "str", "Scalar", "SymInt", "Number", "ScalarType", "dtype")
_HARMLESS = (cst.Assert, cst.Raise, cst.Pass, cst.Return, cst.Import, cst.ImportFrom, cst.FunctionDef)


def read_kernel(kernel: Bound, schema: Schema, names: Names, catalog: Catalog) -> Elements:
    """`ALIGNED` if it is evidently pointwise, and with a `cause` if it evidently is not."""
    own_names = [parameter.name.value for parameter in kernel.inner.parameters]
    if len(own_names) != len(schema.parameters):
        return UNKNOWN
    declared = dict(zip(own_names, schema.parameters, strict=True))
    given = {name: _parameter(name, p.type.removesuffix("?")) for name, p in declared.items()}
    reading = Reading(names, catalog, _run)
    body = _Body(Expressions(kernel.inner, dict(given), reading))
    result = combined(
        [body.run(), *(body.code.variables[name] for name, p in declared.items() if p.is_mutated)]
    )
    if result.kind is not Kind.ALIGNED:
        return result
    uses_every_input = result.inputs == combined(list(given.values())).inputs
    is_plain = reading.is_all_aligned and reading.computes and UNKNOWN not in given.values()
    return result if is_plain and uses_every_input else UNKNOWN


def _parameter(name: str, kind: str) -> Elements:
    if kind == "Tensor":
        return Elements(Kind.ALIGNED, frozenset([name]))
    return CONSTANT if kind in _NUMBERS else UNKNOWN


def _run(function: CodeScope, variables: dict[str, Elements], reading: Reading) -> Elements:
    return _Body(Expressions(function, variables, reading)).run()


class _Body:
    def __init__(self, code: Expressions) -> None:
        self.code = code
        self.results: list[Elements] = []

    def run(self) -> Elements:
        body = self.code.scope.node.body
        if isinstance(body, cst.BaseExpression):
            return self.code.value(body)
        assert isinstance(body, cst.BaseSuite)
        self.block(body)
        return combined(self.results)

    def block(self, suite: cst.BaseSuite) -> None:
        for statement in statements_of(suite.body):
            self.statement(statement)

    def statement(self, node: cst.CSTNode) -> None:
        code = self.code
        match node:
            case cst.Return(value) if value:
                self.results.append(code.value(value))
            case cst.Assign([cst.AssignTarget(target)], value) | cst.AnnAssign(target, _, value) if value:
                self.assignment(target, value)
            case cst.AugAssign(target, operator, value):
                code.assign(target, code.operation(node, operator, [target, value]), value)
            case cst.Expr(value):
                if not (isinstance(value, cst.Call) and code.spelling(value).startswith("torch._check")):
                    code.value(value)
            case cst.If():
                self.branches(node)
            case cst.With(_, body):
                self.block(body)
            case cst.For(target, source, body):
                code.assign(target, CONSTANT if code.value(source) == CONSTANT else UNKNOWN)
                self.block(body)
                if code.reading.take_step():
                    self.block(body)
            case _ if not isinstance(node, _HARMLESS):
                self.forget(node)

    def assignment(self, target: cst.BaseExpression, source: cst.BaseExpression) -> None:
        code = self.code
        match target, source:
            case cst.Tuple(), cst.Call(args=args) if code.spelling(source) == "torch.broadcast_tensors":
                code.assign(target, combined([code.value(arg.value) for arg in args]))
            case cst.Name(), cst.Tuple() | cst.List() if code.value(source).inputs:
                code.assign(target, UNKNOWN)  # An index into it picks a tensor, and no element.
            case cst.Subscript(owner), _ if shifted := self.shifted(forms.neighbours_read(target, source)):
                code.assign(owner, shifted)
            case _:
                code.assign(target, code.value(source))

    def shifted(self, reads: list[cst.Subscript]) -> Elements | None:
        """What a recurrence makes of a tensor, if one of these reads is from the inputs."""
        found = (mixed([self.code.value(read.value)], Spot(self.code.scope.module, read)) for read in reads)
        return next((each for each in found if each.kind is Kind.MIXED), None)

    def branches(self, node: cst.If) -> None:
        code, last = self.code, statements_of(node.body.body)[-1]
        before = dict(code.variables)
        if not isinstance(last, cst.Raise):
            code.condition(node.test)
            self.block(node.body)
        taken, code.variables = code.variables, before
        if isinstance(node.orelse, cst.If):
            self.branches(node.orelse)
        elif node.orelse:
            self.block(node.orelse.body)
        if not isinstance(last, cst.Raise | cst.Return):
            for name, value in taken.items():
                code.variables[name] = combined([value, code.variables.get(name, CONSTANT)])

    def forget(self, node: cst.CSTNode) -> None:
        """For a statement that may do anything to the variables that it names."""
        self.code.reading.is_all_aligned = False
        for inner in walk(node):
            if isinstance(inner, cst.Name) and inner.value in self.code.variables:
                self.code.variables[inner.value] = UNKNOWN
