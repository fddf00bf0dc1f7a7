"""Whether two Python values are the same object, or equal. None means that it is not known."""

import re
from collections.abc import Hashable
from functools import cache

from vmapguard_lint.flow.core.callables import Function
from vmapguard_lint.flow.core.data import Dict, Seq, Tensor
from vmapguard_lint.flow.core.objects import Class, Either, External, Instance
from vmapguard_lint.flow.core.values import NONE, OTHER, Const, Unknown, Value

SENTINEL = External("builtins.object")
# Other names outside the project may be variables, or two names for one thing.
_KNOWN_CLASS = re.compile(r"builtins\.[a-z]+|torch\.Tensor|numpy\.ndarray|torch\.nn\.[A-Z]\w+")


def is_same(left: Value, right: Value) -> bool | None:
    if isinstance(left, Const) and isinstance(right, Const):
        return type(left.value) is type(right.value) and left == right
    for one, other in ((left, right), (right, left)):
        if one == NONE and other != OTHER and not isinstance(other, (Unknown, Either)):
            return False
    return _is_same_definition(left, right)


def is_equal(left: Value, right: Value) -> bool | None:
    if isinstance(left, Const) and isinstance(right, Const):
        return left == right
    if not (isinstance(left, Seq) and isinstance(right, Seq)):
        return _is_same_definition(left, right)
    if left.kind not in ("tuple", "list") or left.kind != right.kind or left.rest or right.rest:
        return None
    if len(left.items) != len(right.items):
        return False
    both = zip(left.items, right.items, strict=True)
    pairs = [(a, b) for a, b in both if isinstance(a, Const) and isinstance(b, Const)]
    return all(a == b for a, b in pairs) and (len(pairs) == len(left.items) or None)


def as_key(value: Value) -> Value:
    """A class, a function or a tuple of constants as a constant, under which a dict can hold an entry."""
    if isinstance(value, Seq) and value.kind == "tuple" and value.rest is None and value.cls is None:
        parts = [item.value for item in value.items if isinstance(item, Const)]
        return Const(tuple(parts)) if len(parts) == len(value.items) else value
    return Const(value) if _is_unique(value) else value


def from_key(key: Hashable) -> Value:
    if isinstance(key, tuple):
        return Seq("tuple", [Const(part) for part in key])
    return key if isinstance(key, Value) else Const(key)


def _is_same_definition(left: Value, right: Value) -> bool | None:
    for one, other in ((left, right), (right, left)):
        if _is_unique(one) and (_is_unique(other) or isinstance(other, (Const, Tensor, Seq, Dict))):
            return one == other
    return True if isinstance(left, External) and left == right else None


def is_known_class(value: Value) -> bool:
    return isinstance(value, External) and _is_class_name(value.name)


@cache
def _is_class_name(name: str) -> bool:
    return _KNOWN_CLASS.fullmatch(name) is not None


def _is_unique(value: Value) -> bool:
    is_sentinel = isinstance(value, Instance) and value.cls == SENTINEL
    return is_sentinel or isinstance(value, (Function, Class)) or is_known_class(value)
