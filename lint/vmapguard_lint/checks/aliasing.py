"""Follows views through compiled functions, to the mutating custom ops that they are given to."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import libcst as cst

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.checks.compiled import compiled_in, method
from vmapguard_lint.checks.views import Memory, Mutation, View
from vmapguard_lint.custom_ops.index import CustomOp, OpIndex, op_index
from vmapguard_lint.custom_ops.registrations import op_name
from vmapguard_lint.events import Event, Spot, Step
from vmapguard_lint.project import Module, Project
from vmapguard_lint.project.code_scopes import CodeScope, passed
from vmapguard_lint.project.names import Bound
from vmapguard_lint.project.syntax import statements_of, walk


@dataclass
class _Trace:
    """What holds for a compiled function together with its helpers."""

    index: OpIndex
    catalog: Catalog
    uses_inductor: bool
    events: list[Event] = field(default_factory=list)
    calls_left: int = 50


def aliased_mutations(module: Module, project: Project, catalog: Catalog) -> Iterator[Event]:
    index = op_index(project)
    for compiled in compiled_in(module, index.names):
        trace = _Trace(index, catalog, compiled.uses_inductor)
        chain = (Step(compiled.spot, f"torch.compile compiles `{compiled.function.inner.name}`"),)
        _Frame(compiled.function.inner, {}, chain, trace).run()
        yield from trace.events


class _Frame:
    def __init__(
        self, scope: CodeScope, given: dict[str, View], chain: tuple[Step, ...], trace: _Trace
    ) -> None:
        self.scope, self.chain, self.trace = scope, chain, trace
        self.variables: dict[str, View] = {}
        self.integers: set[str] = set()
        self.outdated: dict[Memory, Event] = {}
        self.returned: list[View] = []
        for parameter in scope.parameters:
            name = parameter.name.value
            kind = scope.module.code(parameter.annotation.annotation) if parameter.annotation else "Tensor"
            is_container = bool(parameter.star) or not kind.strip("\"'").endswith("Tensor")
            self.variables[name] = View(Memory(name, is_container))
            if kind == "int":
                self.integers.add(name)
        self.variables.update(given)

    def run(self) -> View:
        body = self.scope.node.body
        if isinstance(body, cst.BaseExpression):
            return self.value(body)
        assert isinstance(body, cst.BaseSuite)
        self.block(body)
        return self.returned[0] if len(self.returned) == 1 else View()

    def block(self, suite: cst.BaseSuite) -> None:
        for statement in statements_of(suite.body):
            self.statement(statement)

    def statement(self, node: cst.CSTNode) -> None:
        match node:
            case cst.Assign([cst.AssignTarget(target)], value) | cst.AnnAssign(target, _, value) if value:
                self.assign(target, value)
            case cst.Return(value) if value:
                # A clone that is only returned is made before the op runs.
                for item in _items(value):
                    if isinstance(item, cst.Name):
                        self.outdated.pop(self.variables.get(item.value, View()).memory, None)
                self.returned.append(self.value(value))
            case cst.If():
                self.branches(node)
            case cst.With(_, body) | cst.While(_, body):
                self.block(body)
            case cst.For(cst.Name(name), cst.Call(cst.Name("range")), body):
                self.integers.add(name)
                self.block(body)
            case cst.For(target, _, body):
                self.forget(target)
                self.block(body)
            case cst.Expr() | cst.AugAssign():
                self.made_of_operands(node)
            case _:
                self.forget(node)

    def branches(self, node: cst.If) -> None:
        before = dict(self.variables), dict(self.outdated)
        self.block(node.body)
        variables, outdated = self.variables, self.outdated
        self.variables, self.outdated = before
        if isinstance(node.orelse, cst.If):
            self.branches(node.orelse)
        elif node.orelse:
            self.block(node.orelse.body)
        if not isinstance(statements_of(node.body.body)[-1], cst.Return | cst.Raise):
            self.outdated.update(outdated)
            self.variables = {
                name: each for name, each in variables.items() if self.variables.get(name) == each
            }

    def assign(self, target: cst.BaseExpression, source: cst.BaseExpression) -> None:
        targets = _items(target)
        tensors = [self.value(item) for item in ([source] if targets == [target] else _items(source))]
        if len(targets) > len(tensors) == 1 and tensors[0].is_part:
            tensors *= len(targets)
        elif len(targets) != len(tensors):
            tensors = [View() for _ in targets]
        for each, tensor in zip(targets, tensors, strict=True):
            if isinstance(each, cst.Name):
                self.variables[each.value] = tensor
                tensor.memory.name = tensor.memory.name or each.value
            elif isinstance(each, cst.Attribute):
                self.value(each.value).memory.members[each.attr.value] = tensor

    def forget(self, node: cst.CSTNode) -> None:
        for inner in walk(node):
            if isinstance(inner, cst.Name):
                self.variables.pop(inner.value, None)

    def made_of_operands(self, node: cst.CSTNode) -> View:
        for inner in walk(node, skip=(cst.BaseExpression,)):
            if inner is not node and isinstance(inner, cst.BaseExpression):
                self.value(inner)
        return View(Memory(is_container=isinstance(node, cst.Tuple | cst.BaseList | cst.BaseDict)))

    def value(self, node: cst.BaseExpression) -> View:
        module = self.scope.module
        match node:
            case cst.Name(name):
                tensor = self.variables.setdefault(name, View(Memory(name)))
                if event := self.outdated.pop(tensor.memory, None):
                    self.trace.events.append(event)
                return tensor
            case cst.Attribute(owner, cst.Name("data")):
                return replace(self.value(owner), detached=Spot(module, node))
            case cst.Attribute(owner, cst.Name("T" | "mT")):
                return self.value(owner)
            case cst.Attribute(owner, cst.Name(name)):
                return self.value(owner).member(name, module.code(node))
            case cst.Subscript(owner, items):
                tensor = self.value(owner)
                if not tensor.memory.is_container and all(self.gives_a_view(item.slice) for item in items):
                    return replace(tensor, is_part=True)
                return View()
            case cst.Call():
                return self.call(node, Spot(module, node))
            case cst.Lambda():
                return View()
        return self.made_of_operands(node)

    def gives_a_view(self, index: cst.BaseSlice) -> bool:
        parts = (node for node in walk(index) if isinstance(node, cst.Name | cst.BaseString | cst.List))
        plain = {*self.integers, "None"}
        return isinstance(index, cst.Slice) or all(
            isinstance(p, cst.Name) and p.value in plain for p in parts
        )

    def call(self, node: cst.Call, spot: Spot) -> View:
        names = self.trace.index.names
        name = op_name(self.scope, node.func, names)
        if name and not name.startswith("aten::") and (op := self.trace.index.named(name)):
            self.custom_op(op, node, spot)
            return View()
        own = method(self.scope, node.func, names)
        if function := own or names.function(self.scope, node.func):
            return self.helper(function, node, spot, is_method=own is not None)
        spelling, operands = names.dotted(self.scope, node.func), [arg.value for arg in node.args]
        if not spelling and isinstance(node.func, cst.Attribute):
            spelling, operands = f"torch.Tensor.{node.func.attr.value}", [node.func.value, *operands]
        tensors = [self.value(operand) for operand in operands]
        if tensors and spelling.startswith("torch."):
            return tensors[0].after(spelling, spot, self.trace.catalog)
        return View(Memory(is_container=spelling.startswith("builtins.")))

    def helper(self, function: Bound, node: cst.Call, spot: Spot, is_method: bool) -> View:
        declared = [parameter.name.value for parameter in function.inner.parameters]
        given = {
            name: self.value(arg) for name, arg in (passed(declared[is_method:], node.args) or {}).items()
        }
        if is_method:
            given["self"] = self.value(cst.Name("self"))
        self.trace.calls_left -= 1
        # A decorator may keep the helper out of the graph.
        if self.trace.calls_left < 0 or getattr(function.node, "decorators", None):
            return View()
        closure = self.variables if function.scope is self.scope else {}
        seen = {name: tensor for name, tensor in closure.items() if name not in declared}
        chain = (*self.chain, Step(spot, f"calls `{function.inner.name}`"))
        frame = _Frame(function.inner, {**seen, **given}, chain, self.trace)
        result = frame.run()
        self.outdated.update(frame.outdated)
        return result

    def custom_op(self, op: CustomOp, node: cst.Call, spot: Spot) -> None:
        schema = op.declaration.schema
        given = passed([parameter.name for parameter in schema.parameters], node.args) if schema else None
        mutation = Mutation(op.name, spot, self.chain, [])
        for name, argument in (given or {}).items():
            tensors = [(spot.module.code(item), self.value(item)) for item in _items(argument)]
            if name in op.mutated and not op.is_composite:
                mutation.arguments.extend(tensors)
        if event := mutation.split_base():
            self.trace.events.append(event)
        elif self.trace.uses_inductor:
            self.outdated.update(mutation.outdated_clones(self.variables))


def _items(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """Of a tuple or list, and otherwise the node itself."""
    return [item.value for item in node.elements] if isinstance(node, cst.Tuple | cst.List) else [node]
