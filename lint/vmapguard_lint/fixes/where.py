"""An `if`/`elif` chain of returns, to `torch.where`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import libcst as cst

from vmapguard_lint.findings import Fix
from vmapguard_lint.fixes.editing import Surroundings, indent_of, operand, torch_name
from vmapguard_lint.flow.events import Event, TruthTest
from vmapguard_lint.project import Module, lexing
from vmapguard_lint.project.names import Names, Value
from vmapguard_lint.project.scopes import Scope
from vmapguard_lint.project.syntax import statements_of, walk

_WIDTH = 88
_NO_TENSOR = (
    cst.Tuple,
    cst.BaseList,
    cst.BaseDict,
    cst.BaseSet,
    cst.BaseString,
    cst.GeneratorExp,
    cst.Lambda,
)
_SEVERAL_RESULTS = ("sort", "topk", "kthvalue", "split", "chunk", "unbind", "aminmax", "svd", "eigh", "qr")
_SIDE_EFFECTS = (cst.NamedExpr, cst.Yield, cst.Await)
_BOOLEAN_CALLS = ("any", "all", "isnan", "isinf", "isfinite", "bool")


@dataclass(frozen=True)
class _Chain:
    branches: list[tuple[cst.If, cst.BaseExpression]]
    last: cst.Return


def use_where(event: Event, around: Surroundings) -> Fix | None:
    module, first = event.spot.module, _branch_of(event)
    if first is None:
        return None
    scope = module.scope.holding(first)
    chain, torch, indent = _chain(first, scope), torch_name(scope, first), indent_of(module, first)
    if chain is None or chain.last.value is None or torch is None or indent is None:
        return None
    batched = set(map(_branch_of, around.events))
    conditions = [
        _condition(module, branch.test) if branch in batched else None for branch, _ in chain.branches
    ]
    results = [*(result for _, result in chain.branches), chain.last.value]
    if None in conditions or not all(_can_be_computed_always(result, scope) for result in results):
        return None
    if _may_guard_an_index(chain, results):
        return None
    texts = [module.positions.text(result) for result in results]
    opening, step = [], module.tree.default_indent
    if module.positions.text(first).startswith("elif"):
        opening, indent = ["else:"], indent + step
    edit = module.positions.replace(first, "", through=chain.last)
    kept = [comment[0] for text in (*texts, *conditions) for comment in lexing.comments(text or "")]
    replaced = module.source.between(edit.row, edit.column, edit.end_row, edit.end_column)
    comments = [comment[0] for comment in lexing.comments(replaced) if comment[0] not in kept]
    call = _nested(f"{torch[0]}.where", list(filter(None, conditions)), texts, indent, step, len("return "))
    lines = [*opening, *comments, f"return {call}"]
    return Fix("Use `torch.where`", (*torch[1], replace(edit, text=f"\n{indent}".join(lines))))


def _branch_of(event: Event) -> cst.If | None:
    """The `if` that a batched value decides, if need be through a chained comparison."""
    if not isinstance(event, TruthTest):
        return None
    node = event.spot.node
    if event.statement or not isinstance(node, cst.Comparison):
        return event.statement
    branches = (each for each in event.spot.module.scope.holding(node).nodes if isinstance(each, cst.If))
    return next((branch for branch in branches if branch.test is node), None)


def _chain(first: cst.If, scope: Scope) -> _Chain | None:
    """It may go on with `elif`, with `else` or with the statement that follows."""
    branches = []
    rest: Sequence[cst.CSTNode] = [first, *_statements_after(first, scope)]
    while rest and isinstance(branch := rest[0], cst.If):
        match statements_of(branch.body.body):
            case [cst.Return(cst.BaseExpression() as result)]:
                branches.append((branch, result))
            case _:
                return None
        if isinstance(branch.orelse, cst.Else):
            rest = statements_of(branch.orelse.body.body)
        else:
            rest = [branch.orelse, *rest[1:]] if branch.orelse else rest[1:]
    return _Chain(branches, rest[0]) if len(rest) == 1 and isinstance(rest[0], cst.Return) else None


def _statements_after(statement: cst.If, scope: Scope) -> list[cst.CSTNode]:
    """Those that only this `if` leads to: after an `elif`, the earlier branches must all return."""
    for node in scope.nodes:
        if isinstance(node, cst.If) and node.orelse is statement:
            returns = isinstance(statements_of(node.body.body)[-1], cst.Return | cst.Raise)
            return _statements_after(node, scope) if returns else []
        if isinstance(node, cst.IndentedBlock) and statement in node.body:
            return statements_of(node.body[node.body.index(statement) + 1 :])
    return []


def _can_be_computed_always(result: cst.BaseExpression, scope: Scope) -> bool:
    """As a tensor or a number, without a side effect, and without recursion that the `if` ended."""
    own_name = scope.node.name.value if isinstance(scope.node, cst.FunctionDef) else None
    for node in walk(result):
        match node:
            case cst.Call(cst.Name(name) | cst.Attribute(attr=cst.Name(name))) if name.endswith("_"):
                return False
            case cst.Call(cst.Name(name) | cst.Attribute(cst.Name("self"), cst.Name(name))) if (
                name == own_name
            ):
                return False
            case _ if isinstance(node, _SIDE_EFFECTS):
                return False
    return not _is_no_tensor(result, scope)


def _is_no_tensor(result: cst.CSTNode, scope: Scope, callers: tuple[Scope, ...] = ()) -> bool:
    """As far as this file shows, through variables and the functions that it calls."""
    value = Names().meaning(scope, result)
    if not isinstance(value, Value):
        return isinstance(result, cst.Name) and result.value == "None"
    if not isinstance(value.node, cst.Call):
        return isinstance(value.node, _NO_TENSOR)
    if callee := Names().function(value.scope, value.node.func):
        inner = callee.inner
        returned = (node.value for node in inner.nodes if isinstance(node, cst.Return) and node.value)
        return inner not in callers and any(
            _is_no_tensor(each, inner, (*callers, inner)) for each in returned
        )
    match value.node:
        case cst.Call(cst.Attribute(attr=cst.Name("max" | "min" | "median")), [*_, last]):
            dim = last.value.expression if isinstance(last.value, cst.UnaryOperation) else last.value
            return last.keyword is not None or isinstance(dim, cst.Integer)
        case cst.Call(cst.Attribute(attr=cst.Name(name))):
            return name in _SEVERAL_RESULTS
    return False


def _may_guard_an_index(chain: _Chain, results: Sequence[cst.BaseExpression]) -> bool:
    """`table[i]` under `if i < len(table)` would be out of range for the other samples."""
    indices = (node for result in results for node in walk(result) if isinstance(node, cst.SubscriptElement))
    tests = (branch.test for branch, _ in chain.branches)
    return not _variables(indices).isdisjoint(_variables(tests))


def _variables(roots: Iterable[cst.CSTNode]) -> set[str]:
    return {node.value for root in roots for node in walk(root) if isinstance(node, cst.Name)}


def _condition(module: Module, test: cst.BaseExpression) -> str | None:
    """The test as a boolean tensor."""
    if any(isinstance(node, _SIDE_EFFECTS) for node in walk(test)):
        return None
    match test:
        case cst.UnaryOperation(cst.Not(), inner):
            negated = _condition(module, inner)
            return negated and f"~({negated})"
        case cst.Comparison() | cst.BooleanOperation():
            return _boolean(module, test)
    return _boolean(module, test) or f"{operand(module, test)} != 0"


def _boolean(module: Module, test: cst.BaseExpression) -> str | None:
    """For a test that is a boolean whether or not it is a tensor, since `&` and `|` take both."""
    match test:
        case cst.BooleanOperation(left, operator, right):
            sides = [_boolean(module, left), _boolean(module, right)]
            sign = " & " if isinstance(operator, cst.And) else " | "
            return None if None in sides else sign.join(f"({side})" for side in sides)
        case cst.Comparison(left, targets):
            if any(isinstance(t.operator, cst.Is | cst.IsNot | cst.In | cst.NotIn) for t in targets):
                return None
            if len(targets) == 1:
                return module.positions.text(test)
            pairs = pairwise(operand(module, side) for side in (left, *(t.comparator for t in targets)))
            signs = (module.code(target.operator) for target in targets)
            return " & ".join(f"({a} {sign} {b})" for sign, (a, b) in zip(signs, pairs, strict=True))
        case cst.Call(cst.Attribute(attr=cst.Name(name))) if name in _BOOLEAN_CALLS:
            return module.positions.text(test)
    return None


def _nested(
    where: str, conditions: list[str], results: list[str], indent: str, step: str, lead: int = 0
) -> str:
    if not conditions:
        return results[0]
    rest = _nested(where, conditions[1:], results[1:], indent + step, step)
    arguments = [conditions[0], results[0], rest]
    flat = f"{where}({', '.join(arguments)})"
    if "\n" not in flat and len(indent) + lead + len(flat) <= _WIDTH:
        return flat
    return f"{where}(\n" + "".join(f"{indent}{step}{argument},\n" for argument in arguments) + f"{indent})"
