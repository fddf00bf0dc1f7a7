"""The methods of constant strings by which code picks a branch."""

from functools import partial

from vmapguard_lint.flow.core.data import Seq
from vmapguard_lint.flow.core.objects import Invocation, Native
from vmapguard_lint.flow.core.values import UNKNOWN, Const, Value, text
from vmapguard_lint.tables.op_groups import listed

_FOLDED = listed(
    "lower upper casefold capitalize strip lstrip rstrip removeprefix removesuffix startswith endswith find "
    "isdigit split rsplit partition rpartition"
)


def member(owner: Value, name: str) -> Value | None:
    known = text(owner)
    return Native(partial(_fold, known, name)) if known is not None and name in _FOLDED else None


def _fold(known: str, name: str, call: Invocation) -> Value:
    if call.keywords or not call.is_complete:
        return UNKNOWN
    try:
        result = getattr(known, name)(*map(_constant, call.positional))
    except (TypeError, ValueError, OverflowError):
        return UNKNOWN
    if isinstance(result, (list, tuple)):
        return Seq("list" if isinstance(result, list) else "tuple", [Const(part) for part in result])
    return Const(result)


def _constant(value: Value) -> object:
    """Any other value is passed as it is, and refused by the method."""
    if isinstance(value, Seq) and value.rest is None:
        return tuple(item.value if isinstance(item, Const) else item for item in value.items)
    return value.value if isinstance(value, Const) else value
