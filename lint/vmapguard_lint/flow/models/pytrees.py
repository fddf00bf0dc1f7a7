"""The pytree functions of torch and optree."""

from vmapguard_lint.flow.core.copying import replace
from vmapguard_lint.flow.core.data import Seq, Tensor
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.lattice import join_all, leaves, map_leaves
from vmapguard_lint.flow.core.objects import External, Invocation
from vmapguard_lint.flow.core.values import Data, Value
from vmapguard_lint.flow.models.declaring import model, named_model


@model("pytree", "tree_map")
def _map(interp: Interpreter, given: Invocation) -> Value:
    others = [join_all(leaves(tree)) for tree in given.positional[2:]]

    def change(leaf: Value) -> Value:
        result = interp.call(given.get(0, "func"), given.given(leaf, *others))
        return result if isinstance(leaf, Tensor) and not leaf.maybe_tree else _tree_of(interp, result)

    return map_leaves(change, given.get(1, "tree"))


@model("pytree", "tree_map_only")
def _map_only(interp: Interpreter, given: Invocation) -> Value:
    if given.get(0) != External("torch.Tensor"):
        return interp.unknown()
    function, tree = given.get(1, "func"), given.get(2, "tree")
    return map_leaves(lambda v: _map(interp, given.given(function, v)) if isinstance(v, Data) else v, tree)


@named_model("pytree", "tree_leaves", "tree_flatten")
def _flatten(name: str, interp: Interpreter, given: Invocation) -> Value:
    found = Seq("list", [], join_all(leaves(given.get(0, "tree"))), interp.context)
    return found if name == "tree_leaves" else Seq("tuple", [found, interp.unknown()])


@model("pytree", "tree_unflatten")
def _unflatten(interp: Interpreter, given: Invocation) -> Value:
    """torch takes the leaves first, and optree last."""
    listed = (leaf for value in given.values if isinstance(value, Seq) for leaf in leaves(value))
    return _tree_of(interp, join_all(listed))


def _tree_of(interp: Interpreter, leaf: Value) -> Value:
    """A tree whose structure is not known, and whose leaves are all like this one."""
    return replace(leaf, maybe_tree=True, shape=None) if isinstance(leaf, Tensor) else interp.unknown()
