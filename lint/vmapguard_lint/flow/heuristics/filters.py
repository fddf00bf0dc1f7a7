"""Code that picks some of a module's parameters, after which they no longer stand for all of them."""

import libcst as cst

from vmapguard_lint.flow.core.copying import replace
from vmapguard_lint.flow.core.lattice import map_tensors, tensors
from vmapguard_lint.flow.core.values import Value


def selected(value: Value) -> Value:
    """A member of a collection after a filter."""
    if not any(tensor.role for tensor in tensors(value)):
        return value
    return map_tensors(lambda tensor: replace(tensor, role="selection") if tensor.role else tensor, value)


def seen_in(loop: cst.For, item: Value) -> Value:
    """A loop with an `if` in it may keep only some of its items."""
    return selected(item) if any(isinstance(statement, cst.If) for statement in loop.body.body) else item
