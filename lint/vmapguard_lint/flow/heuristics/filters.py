"""Code that picks some of a module's parameters, after which they no longer stand for all of them."""

from dataclasses import replace

import libcst as cst

from vmapguard_lint.flow.core.data import Tensor
from vmapguard_lint.flow.core.lattice import map_leaves, tensors
from vmapguard_lint.flow.core.values import Value


def selected(value: Value) -> Value:
    """A member of a collection after a filter."""
    if not any(tensor.role for tensor in tensors(value)):
        return value
    return map_leaves(
        lambda v: replace(v, role="selection") if isinstance(v, Tensor) and v.role else v, value
    )


def seen_in(loop: cst.For, item: Value) -> Value:
    """A loop with an `if` in it may keep only some of its items."""
    return selected(item) if any(isinstance(statement, cst.If) for statement in loop.body.body) else item
