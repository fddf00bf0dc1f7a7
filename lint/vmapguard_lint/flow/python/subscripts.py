"""Reading and writing `owner[key]`."""

import libcst as cst

from vmapguard_lint.flow.containers import forget_order, has_index, selected, set_item
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.identity import as_key
from vmapguard_lint.flow.lattice import join_all, possible_levels, vague
from vmapguard_lint.flow.library import indexing, unresolved
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Class, External, Instance, Invocation
from vmapguard_lint.flow.protocols import any_item, read_on_host
from vmapguard_lint.flow.values import (
    ARRAY,
    NONE,
    OTHER,
    Const,
    Dict,
    Plain,
    Seq,
    Slice,
    Tensor,
    Unknown,
    Value,
    integer,
    is_batched,
)


def read(m: Machine, node: cst.Subscript) -> Value:
    return get_item(m, m.evaluate(node.value), _key(m, node), m.spot(node))


def write(m: Machine, node: cst.Subscript, value: Value) -> None:
    owner, key, spot = m.evaluate(node.value), _key(m, node), m.spot(node)
    if isinstance(owner, Tensor):
        indexing.write(m, owner, key, value, spot)
    elif isinstance(owner, Seq) and isinstance(key, Slice):
        if key.span == slice(None) and m.context.surely_follows(owner.born):
            owner.items, owner.rest = [], None
        set_item(m, owner, key, any_item(m, value, spot), spot)
    elif isinstance(owner, (Seq, Dict)):
        if isinstance(owner, Seq):
            read_on_host(m, key, spot, "indexing a list")
        set_item(m, owner, key, value, spot)
    elif isinstance(owner, Instance):
        m.call_method(owner, "__setitem__", Invocation(spot, (key, value)))
    elif owner == ARRAY:
        read_on_host(m, value, spot, "writing into a numpy array")


def delete(m: Machine, node: cst.Subscript) -> None:
    owner = m.evaluate(node.value)
    if isinstance(owner, Dict):
        m.call_method(owner, "pop", Invocation(m.spot(node), (_key(m, node),)))
    elif isinstance(owner, Seq):
        forget_order(owner)
    else:
        unresolved.forget_state(owner)


def get_item(m: Machine, owner: Value, key: Value, spot: Spot) -> Value:
    match owner:
        case Tensor():
            return indexing.read(m, owner, key, spot)
        case Seq():
            read_on_host(m, key, spot, f"indexing a {'list' if owner.kind == 'list' else 'tuple'}")
            return _from_sequence(m, owner, key)
        case Dict() if isinstance(constant := as_key(key), Const):
            return owner.entries.get(constant.value) or owner.rest or m.unknown()
        case Dict():
            return join_all(owner.members)
        case Instance():
            return m.call_method(owner, "__getitem__", Invocation(spot, (key,)))
        case Class() | External() if not is_batched(key):  # A generic type.
            return owner if isinstance(owner, Class) or owner.name.startswith("typing.") else Unknown()
        case Plain(kind="array"):
            read_on_host(m, key, spot, "indexing a numpy array")
            return OTHER
        case Const(value=str()):
            read_on_host(m, key, spot, "indexing a string")
            return vague(owner)
        case Const() | Plain():
            return vague(owner)
        case Unknown() if isinstance(key, Tensor) and key.levels and key.boolean:
            return indexing.read(m, Tensor(maybe=owner.maybe), key, spot)
    return Unknown(maybe=possible_levels(owner, key)) if isinstance(owner, Unknown) else m.unknown()


def _key(m: Machine, node: cst.Subscript) -> Value:
    parts = [_key_part(m, element.slice) for element in node.slice]
    is_tuple = len(parts) > 1 or isinstance(node.slice[0].comma, cst.Comma)
    return Seq("tuple", parts) if is_tuple else parts[0]


def _key_part(m: Machine, node: cst.BaseSlice) -> Value:
    if isinstance(node, cst.Index):
        return m.unknown() if node.star else m.evaluate(node.value)
    assert isinstance(node, cst.Slice)
    bounds = [NONE if bound is None else m.evaluate(bound) for bound in (node.lower, node.upper, node.step)]
    for bound in bounds:
        read_on_host(m, bound, m.spot(node), "a slice bound")
    return Slice.of(bounds)


def _from_sequence(m: Machine, sequence: Seq, key: Value) -> Value:
    if isinstance(key, Slice):
        span = key.span
        if span is not None and sequence.rest is None:
            return Seq(sequence.kind, sequence.items[span], None, m.context)
        rest = selected(join_all(sequence.members)) if sequence.members else None
        return Seq(sequence.kind, [], rest, m.context)
    index = integer(key)
    if index is not None and has_index(sequence, index):
        return sequence.items[index]
    if index is not None and index >= 0 and sequence.rest is not None:
        return sequence.rest
    return join_all(sequence.members)
