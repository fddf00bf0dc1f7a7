"""The pytree functions of torch and optree."""

from dataclasses import replace

from vmapguard_lint.flow.lattice import join_all, leaves, map_leaves
from vmapguard_lint.flow.library.registry import model, named_model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import External, Invocation
from vmapguard_lint.flow.values import Data, Seq, Tensor, Value


@model("pytree", "tree_map")
def _map(m: Machine, given: Invocation) -> Value:
    others = [join_all(leaves(tree)) for tree in given.positional[2:]]

    def change(leaf: Value) -> Value:
        result = m.call(given.get(0, "func"), given.given(leaf, *others))
        return result if isinstance(leaf, Tensor) and not leaf.opaque else _tree_of(m, result)

    return map_leaves(change, given.get(1, "tree"))


@model("pytree", "tree_map_only")
def _map_only(m: Machine, given: Invocation) -> Value:
    if given.get(0) != External("torch.Tensor"):
        return m.unknown()
    function, tree = given.get(1, "func"), given.get(2, "tree")
    return map_leaves(lambda v: _map(m, given.given(function, v)) if isinstance(v, Data) else v, tree)


@named_model("pytree", "tree_leaves", "tree_flatten")
def _flatten(name: str, m: Machine, given: Invocation) -> Value:
    found = Seq("list", [], join_all(leaves(given.get(0, "tree"))), m.context)
    return found if name == "tree_leaves" else Seq("tuple", [found, m.unknown()])


@model("pytree", "tree_unflatten")
def _unflatten(m: Machine, given: Invocation) -> Value:
    """torch takes the leaves first, and optree last."""
    listed = (leaf for value in given.values if isinstance(value, Seq) for leaf in leaves(value))
    return _tree_of(m, join_all(listed))


def _tree_of(m: Machine, leaf: Value) -> Value:
    """A tree whose structure is not known, and whose leaves are all like this one."""
    return replace(leaf, opaque=True, shape=None) if isinstance(leaf, Tensor) else m.unknown()
