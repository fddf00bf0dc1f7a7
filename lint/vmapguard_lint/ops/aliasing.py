"""Follows views through compiled functions, to the mutating custom ops that they are given to.

`torch.compile` groups an op's mutated arguments by their base, and writes each base back once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations

import libcst as cst

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.events import KeptSnapshot, SplitBase
from vmapguard_lint.flow.events import Event, Spot, Step
from vmapguard_lint.flow.syntax import statements_of, walk
from vmapguard_lint.ops.compiled import Compiled, compiled_in, method
from vmapguard_lint.ops.index import CustomOp, OpIndex, op_index
from vmapguard_lint.ops.registrations import op_name
from vmapguard_lint.project import Module, Project
from vmapguard_lint.project.names import Value
from vmapguard_lint.project.scopes import Function, Scope, parameters, passed

_MAX_CALLS = 50
_PARTS = ("chunk", "split", "tensor_split", "unbind", "narrow", "select", "diagonal")
_VIEWS_IF_CONTIGUOUS = ("reshape", "flatten", "contiguous")


@dataclass(eq=False)
class _Memory:
    name: str
    is_container: bool = False
    members: dict[str, _Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Tensor:
    memory: _Memory
    detached: Spot | None = None
    """The last `detach`. The compiler takes its result for a base of its own."""
    is_part: bool = False
    clone_of: _Tensor | None = None
    cloned_at: Spot | None = None

    def member(self, key: str, name: str) -> _Tensor:
        return self.memory.members.setdefault(key, _Tensor(_Memory(name)))


@dataclass
class _Trace:
    """What holds for a compiled function together with its helpers."""

    compiled: Compiled
    index: OpIndex
    catalog: Catalog
    events: list[Event] = field(default_factory=list)
    calls_left: int = _MAX_CALLS


def aliased_mutations(module: Module, project: Project, catalog: Catalog) -> Iterator[Event]:
    index = op_index(project)
    for compiled in compiled_in(module, index.names):
        trace = _Trace(compiled, index, catalog)
        chain = (Step(compiled.spot, f"torch.compile compiles `{_name(compiled.function)}`"),)
        _Frame(compiled.function.inner, {}, chain, trace).run()
        yield from trace.events


def _name(function: Value) -> str:
    return function.node.name.value if isinstance(function.node, cst.FunctionDef) else "lambda"


class _Frame:
    def __init__(
        self, scope: Scope, given: dict[str, _Tensor], chain: tuple[Step, ...], trace: _Trace
    ) -> None:
        assert isinstance(scope.node, Function)
        self.scope, self.function, self.chain, self.trace = scope, scope.node, chain, trace
        self.variables: dict[str, _Tensor] = {}
        self.integers: set[str] = set()
        self.stale: dict[_Memory, Event] = {}
        """Clones whose source has been mutated since, with what to report if one is used."""
        for parameter in parameters(self.function):
            name = parameter.name.value
            kind = scope.module.code(parameter.annotation.annotation) if parameter.annotation else "Tensor"
            is_container = bool(parameter.star) or "[" in kind or not kind.strip("\"'").endswith("Tensor")
            self.variables[name] = _Tensor(_Memory(name, is_container))
            self.integers.update([name] if kind == "int" else [])
        self.variables.update(given)

    def run(self) -> None:
        body = self.function.body
        if isinstance(body, cst.BaseExpression):
            self.value(body)
        else:
            self.block(body)

    def block(self, suite: cst.BaseSuite) -> None:
        for statement in statements_of(suite.body):
            self.statement(statement)

    def statement(self, node: cst.CSTNode) -> None:
        match node:
            case cst.Assign([cst.AssignTarget(target)], value) | cst.AnnAssign(target, _, value) if value:
                self.assign(target, value)
            case cst.Return(cst.Name()):
                pass  # A clone that is only returned is made before the op runs.
            case cst.Return(cst.Tuple(items)):
                for item in (item for item in items if not isinstance(item.value, cst.Name)):
                    self.value(item.value)
            case cst.If() | cst.Else():
                self.branches(node)
            case cst.With(_, body) | cst.While(_, body):
                self.block(body)
            case cst.For(target, source, body):
                self.forget(target)
                match target, source:
                    case cst.Name(name), cst.Call(cst.Name("range")):
                        self.integers.add(name)
                self.block(body)
            case cst.Expr() | cst.Return() | cst.AugAssign():
                self.operands(node)
            case _:
                self.forget(node)

    def branches(self, node: cst.If | cst.Else) -> None:
        before, stale = dict(self.variables), dict(self.stale)
        self.block(node.body)
        if isinstance(node, cst.If):
            taken, self.variables, self.stale, stale = self.variables, before, stale, self.stale
            if node.orelse:
                self.branches(node.orelse)
            if not isinstance(statements_of(node.body.body)[-1], cst.Return | cst.Raise):
                self.stale.update(stale)
                for name in [name for name, value in taken.items() if self.variables.get(name) != value]:
                    self.variables[name] = _Tensor(_Memory(name))

    def assign(self, target: cst.BaseExpression, source: cst.BaseExpression) -> None:
        match target, source:
            case cst.Tuple(names), cst.Tuple(values) if len(names) == len(values):
                for name, tensor in zip(names, [self.value(item.value) for item in values], strict=True):
                    self.bind(name.value, tensor)
            case cst.Tuple(names), _:
                parts = self.value(source)
                for name in names:
                    self.bind(name.value, parts if parts.is_part else self.fresh(name.value))
            case _:
                self.bind(target, self.value(source))

    def bind(self, target: cst.BaseExpression, tensor: _Tensor) -> None:
        if isinstance(target, cst.Name):
            self.variables[target.value] = tensor
            tensor.memory.name = tensor.memory.name or target.value
        elif isinstance(target, cst.Attribute):
            self.value(target.value).memory.members[target.attr.value] = tensor

    def forget(self, node: cst.CSTNode) -> None:
        for inner in walk(node):
            if isinstance(inner, cst.Name):
                self.variables.pop(inner.value, None)

    def fresh(self, node: cst.CSTNode) -> _Tensor:
        return _Tensor(_Memory("", isinstance(node, cst.Tuple | cst.BaseList | cst.BaseDict)))

    def operands(self, node: cst.CSTNode) -> _Tensor:
        """For a node that makes something new of the expressions in it."""
        for inner in walk(node, skip=(cst.BaseExpression,)):
            if inner is not node and isinstance(inner, cst.BaseExpression):
                self.value(inner)
        return self.fresh(node)

    def value(self, node: cst.BaseExpression) -> _Tensor:
        spot = Spot(self.scope.module, node)
        match node:
            case cst.Name(name):
                tensor = self.variables.setdefault(name, _Tensor(_Memory(name)))
                if event := self.stale.pop(tensor.memory, None):
                    self.trace.events.append(event)
                return tensor
            case cst.Attribute(owner, cst.Name("data")):
                return replace(self.value(owner), detached=spot)
            case cst.Attribute(owner, cst.Name("T" | "mT")):
                return self.value(owner)
            case cst.Attribute(owner, cst.Name(name)):
                return self.value(owner).member(name, spot.module.code(node))
            case cst.Subscript(owner, items):
                tensor = self.value(owner)
                if not tensor.memory.is_container and all(self.is_basic(item.slice) for item in items):
                    return replace(tensor, is_part=True)
                return tensor.member(spot.module.code(node), spot.module.code(node))
            case cst.Call():
                return self.call(node, spot)
            case cst.Lambda():
                return self.fresh(node)
        return self.operands(node)

    def is_basic(self, index: cst.BaseSlice) -> bool:
        """Whether indexing with it gives a view, and no copy."""
        names = (node for node in walk(index) if isinstance(node, cst.Name | cst.BaseString | cst.List))
        allowed = {*self.integers, "None"}
        return isinstance(index, cst.Slice) or all(
            isinstance(n, cst.Name) and n.value in allowed for n in names
        )

    def call(self, node: cst.Call, spot: Spot) -> _Tensor:
        names = self.trace.index.names
        name = op_name(self.scope, node.func, names)
        if name and not name.startswith("aten::") and (op := self.trace.index.named(name)):
            self.custom_op(op, node, spot)
            return self.fresh(node)
        spelling = names.dotted(self.scope, node.func)
        own = method(self.scope, node.func, names)
        if function := own or names.function(self.scope, node.func):
            self.helper(function, node, spot, is_method=own is not None)
            return self.fresh(node)
        operands = [arg.value for arg in node.args]
        if not spelling and isinstance(node.func, cst.Attribute):
            spelling, operands = f"torch.Tensor.{node.func.attr.value}", [node.func.value, *operands]
        tensors = [self.value(operand) for operand in operands]
        return (
            self.result(spelling, tensors[0], spot)
            if tensors and spelling.startswith("torch.")
            else self.fresh(node)
        )

    def result(self, spelling: str, tensor: _Tensor, spot: Spot) -> _Tensor:
        name, known = spelling.rpartition(".")[2], self.trace.catalog.spelling(spelling)
        if name == "detach":
            return replace(tensor, detached=spot)
        if name == "clone":
            return _Tensor(_Memory(""), clone_of=tensor, cloned_at=spot)
        if name in _PARTS:
            return replace(tensor, is_part=True)
        is_view = (known and known.view) or (name in _VIEWS_IF_CONTIGUOUS and not tensor.is_part)
        return tensor if is_view else self.fresh(spot.node)

    def helper(self, function: Value, node: cst.Call, spot: Spot, is_method: bool) -> None:
        assert isinstance(function.node, Function)
        declared = [parameter.name.value for parameter in parameters(function.node)]
        given = {
            name: self.value(arg) for name, arg in (passed(declared[is_method:], node.args) or {}).items()
        }
        if is_method:
            given["self"] = self.value(cst.Name("self"))
        self.trace.calls_left -= 1
        # A decorator may keep the helper out of the graph.
        if self.trace.calls_left >= 0 and not getattr(function.node, "decorators", ()):
            closure = self.variables if function.scope is self.scope else {}
            seen = {name: tensor for name, tensor in closure.items() if name not in declared}
            chain = (*self.chain, Step(spot, f"calls `{_name(function)}`"))
            frame = _Frame(function.inner, {**seen, **given}, chain, self.trace)
            frame.run()

    def custom_op(self, op: CustomOp, node: cst.Call, spot: Spot) -> None:
        schema = op.declaration.schema
        given = passed([p.name for p in schema.parameters], node.args) if schema else None
        mutated: list[tuple[str, _Tensor]] = []
        for name, argument in (given or {}).items():
            items = (
                [item.value for item in argument.elements]
                if isinstance(argument, cst.List | cst.Tuple)
                else [argument]
            )
            tensors = [(spot.module.code(item), self.value(item)) for item in items]
            mutated += tensors if name in op.mutated and not op.is_composite else []
        for (first, one), (second, other) in combinations(mutated, 2):
            if one.memory is other.memory and one.detached != other.detached:
                detach = one.detached or other.detached
                assert detach
                origin = Step(detach, f"`{detach.module.code(detach.node)}` becomes a base of its own")
                event = SplitBase(
                    spot=spot,
                    chain=self.chain,
                    origin=origin,
                    op=op.name,
                    base=one.memory.name,
                    arguments=(first, second),
                )
                self.trace.events.append(event)
                return
        if self.trace.compiled.uses_inductor:
            self.outdate_clones({tensor.memory for _, tensor in mutated}, op, spot)

    def outdate_clones(self, mutated: set[_Memory], op: CustomOp, spot: Spot) -> None:
        """Inductor drops a clone, and then saves the old values by cloning the whole base around the op."""
        for name, tensor in self.variables.items():
            source = tensor.clone_of
            if (
                source
                and tensor.cloned_at
                and source.is_part
                and source.memory in mutated
                and tensor.memory not in mutated
            ):
                origin = Step(tensor.cloned_at, f"`{name}` is cloned before the op, and used after it")
                self.stale[tensor.memory] = KeptSnapshot(
                    spot=spot,
                    chain=self.chain,
                    origin=origin,
                    op=op.name,
                    base=source.memory.name,
                    snapshot=name,
                )
