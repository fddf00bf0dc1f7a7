"""An in-place op that falls back, to its plain form."""

import re

import libcst as cst

from pytest_vmapguard.catalog import Argument, Call, Catalog, Stack
from vmapguard_lint.findings import Edit, Fix
from vmapguard_lint.fixes.editing import Surroundings, operand
from vmapguard_lint.flow.events import Event, OpProblem
from vmapguard_lint.project.names import Names
from vmapguard_lint.project.scopes import Scope
from vmapguard_lint.project.syntax import walk

# Their plain forms give booleans, where the in-place forms keep the dtype.
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "less", "greater", "not", "logical")
_OTHER_MEANING = ("bernoulli", "normal", "resize", "resize_as")
_MAY_RETURN_THEIR_INPUT = re.compile(
    r"""to|to_dense|type|type_as|as_tensor|asarray|from_\w+|contiguous|reshape|reshape_as|flatten|ravel
    |c?float|c?double|c?half|bfloat16|byte|char|short|int|long|bool|cpu|cuda|xpu|pin_memory|dequantize
    |atleast_\dd|broadcast_\w+|meshgrid|cartesian_prod|einsum|sum_to_size|\w*dropout\w*
    |conj\w*|resolve_\w+|real|positive""",
    re.VERBOSE,
)
_DISPLAYS = (cst.BaseList, cst.Tuple, cst.BaseSet, cst.BaseDict)


def use_plain_op(event: Event, around: Surroundings) -> Fix | None:
    if not isinstance(event, OpProblem) or event.legacy:
        return None
    node = event.spot.node
    scope = event.spot.module.scope.holding(node)
    is_operator = isinstance(node, cst.AugAssign)
    plain = (
        event.spelling.replace(".__i", ".__")
        if is_operator and "__" in event.spelling
        else event.spelling[:-1]
    )
    if not event.spelling.endswith("_") or not _is_batched(plain, around.catalog):
        return None
    if isinstance(node, cst.AugAssign):
        edits = _for_operator(node, scope, around.catalog)
    else:
        edits = _for_call(node, scope, around.catalog) if isinstance(node, cst.Call) else ()
    return Fix("Use the op that does not work in place", edits) if edits else None


def _is_batched(spelling: str, catalog: Catalog) -> bool:
    known = catalog.spelling(spelling)
    if known is None or known.view or Stack.VMAP not in known.effects or spelling.endswith(_OTHER_MEANING):
        return False
    return not known.predict(Stack.VMAP, Call([Argument(batched=True, kind="tensor")], complete=False))


def _for_operator(node: cst.AugAssign, scope: Scope, catalog: Catalog) -> tuple[Edit, ...]:
    module = scope.module
    target, sign = module.positions.text(node.target), module.code(node.operator).removesuffix("=")
    rest = f"{sign} {operand(module, node.value)}"
    if _is_unshared(node.target, scope, catalog):
        return (module.positions.replace(node, f"{target} = {target} {rest}"),)
    if _is_repeatable(node.target) and not _mentions(node.value, node.target):
        return (module.positions.replace(node, f"{target}.copy_({target}.clone() {rest})"),)
    return ()


def _for_call(node: cst.Call, scope: Scope, catalog: Catalog) -> tuple[Edit, ...]:
    positions, target = scope.module.positions, _written(node, scope)
    if target is None or not isinstance(node.func, cst.Attribute):
        return ()
    name = node.func.attr.value[:-1]
    renamed, keeps_dtype = positions.replace(node.func.attr, name), name.partition("_")[0] not in _TESTS
    if keeps_dtype and _is_new(target, scope, catalog):
        return (renamed,)
    rest = node.args if target is node.func.value else node.args[1:]
    text, call = positions.text(target), scope.module.tree.code_for_node(cst.Call(cst.Name(name), rest))
    if keeps_dtype and _is_unshared(target, scope, catalog):
        if any(isinstance(n, cst.Return) and n.value is node for n in scope.nodes):
            return (renamed,)
        if any(isinstance(n, cst.Expr) and n.value is node for n in scope.nodes) and not node.lpar:
            return (positions.replace(node, f"{text} = {text}.{call}"),)
    if not _is_repeatable(target) or any(_mentions(arg, target) for arg in rest):
        return ()
    # The clone is what autograd keeps, since `copy_` overwrites the input.
    return (positions.replace(node, f"{text}.copy_({text}.clone().{call})"),)


def _written(call: cst.Call, scope: Scope) -> cst.BaseExpression | None:
    """The receiver of a method, or the first argument of a function such as `torch.clamp_`."""
    if not isinstance(call.func, cst.Attribute):
        return None
    if Names().dotted(scope, call.func.value) != "torch":
        return call.func.value
    return call.args[0].value if call.args and not call.args[0].star and not call.args[0].keyword else None


def _is_new(node: object, scope: Scope, catalog: Catalog) -> bool:
    """Whether an expression evidently makes a tensor that shares no memory."""
    if isinstance(node, cst.BinaryOperation):
        return not _is_container(node)
    if not isinstance(node, cst.Call) or not isinstance(node.func, cst.Attribute):
        return isinstance(node, cst.Comparison)
    if any(arg.keyword and arg.keyword.value in ("inplace", "out") for arg in node.args):
        return False
    name = node.func.attr.value
    if name.endswith("_"):
        return _is_new(_written(node, scope), scope, catalog)
    known = catalog.spelling(Names().dotted(scope, node.func) or f"torch.Tensor.{name}")
    return known is not None and not known.view and not _MAY_RETURN_THEIR_INPUT.fullmatch(name)


def _is_container(node: cst.BaseExpression) -> bool:
    """Such as `[y]` or `states + (y,)`, which holds its tensors and does not compute with them."""
    if isinstance(node, cst.BinaryOperation):
        return _is_container(node.left) or _is_container(node.right)
    return isinstance(node, _DISPLAYS)


def _is_unshared(target: cst.BaseExpression, scope: Scope, catalog: Catalog) -> bool:
    """Whether it is a local variable whose tensor no other name can see, so that it may be rebound."""
    if not isinstance(target, cst.Name) or target.value not in scope.bindings:
        return False
    values = scope.bindings[target.value]
    if not all(isinstance(value, cst.AugAssign) or _is_new(value, scope, catalog) for value in values):
        return False
    if any(_mentions(inner, target) for inner in scope.children):
        return False
    kept = (value for value in map(_kept, scope.nodes) if value and not _is_new(value, scope, catalog))
    return not any(_mentions(value, target) for value in kept)


def _kept(node: cst.CSTNode) -> cst.CSTNode | None:
    """The value that a node may hold on to under another name."""
    match node:
        case cst.Assign([_, _, *_]):
            return node
        case (
            cst.Assign(value=value)
            | cst.AnnAssign(value=value)
            | cst.NamedExpr(value=value)
            | cst.For(iter=value)
        ):
            return value
        case cst.AugAssign(value=value) if _is_container(value):
            return value
        case cst.Expr(cst.Call(cst.Attribute(attr=cst.Name(name))) as call) if not name.endswith("_"):
            return call
    return None


def _is_repeatable(node: cst.BaseExpression) -> bool:
    """Whether evaluating it again gives the same tensor, or a view of the same memory."""
    return not any(isinstance(inner, cst.Call | cst.NamedExpr) for inner in walk(node)) and isinstance(
        node, cst.Name | cst.Attribute | cst.Subscript
    )


def _mentions(node: cst.CSTNode, target: cst.BaseExpression) -> bool:
    return any(type(inner) is type(target) and inner.deep_equals(target) for inner in walk(node))
