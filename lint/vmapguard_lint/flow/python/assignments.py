"""Binding values to targets."""

import libcst as cst

from vmapguard_lint.flow.containers import extend
from vmapguard_lint.flow.hierarchy import find_member
from vmapguard_lint.flow.lattice import join_all
from vmapguard_lint.flow.library import tensors
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Instance, Invocation
from vmapguard_lint.flow.protocols import items_of
from vmapguard_lint.flow.python import attributes, names, operators, subscripts
from vmapguard_lint.flow.values import Dict, Seq, Tensor, Value


def assign(m: Machine, target: cst.BaseExpression, value: Value) -> None:
    spot = m.spot(target)
    match target:
        case cst.Name():
            names.store(m, target.value, value, spot)
        case cst.Attribute():
            attributes.write(m, m.evaluate(target.value), target.attr.value, value, spot)
        case cst.Subscript():
            subscripts.write(m, target, value)
        case cst.Tuple() | cst.List():
            _unpack(m, target, items_of(m, value, spot))


def run_assign(m: Machine, node: cst.Assign) -> None:
    value = m.evaluate(node.value)
    for target in node.targets:
        assign(m, target.target, value)


def run_annotated(m: Machine, node: cst.AnnAssign) -> None:
    if node.value is not None:
        assign(m, node.target, m.evaluate(node.value))


def run_augmented(m: Machine, node: cst.AugAssign) -> None:
    old, operand, spot = m.evaluate(node.target), m.evaluate(node.value), m.spot(node)
    name = operators.AUGMENTED[type(node.operator)]
    if isinstance(old, Seq) and old.kind == "list" and name == "add":
        extend(m, old, items_of(m, operand, spot), spot)
    elif isinstance(old, Dict) and name == "or":
        m.call_method(old, "update", Invocation(spot, (operand,)))
    elif isinstance(old, Instance) and find_member(old.cls, f"__i{name}__"):
        assign(m, node.target, m.call_method(old, f"__i{name}__", Invocation(spot, (operand,))))
    elif isinstance(old, Tensor) and name != "matmul":  # Tensor has no `@=` of its own.
        tensors.call(m, f"torch.Tensor.__i{name}__", Invocation(spot, (old, operand)))
    else:
        assign(m, node.target, operators.binary(m, name, old, operand, spot))


def run_del(m: Machine, node: cst.Del) -> None:
    named = node.target
    for target in [e.value for e in named.elements] if isinstance(named, (cst.Tuple, cst.List)) else [named]:
        if not isinstance(target, cst.Subscript):
            assign(m, target, m.unknown())
        else:
            subscripts.delete(m, target)


def _unpack(m: Machine, target: cst.Tuple | cst.List, source: Seq) -> None:
    starred = [isinstance(element, cst.StarredElement) for element in target.elements]
    count = starred.index(True) if True in starred else len(starred)
    other = source.rest or m.unknown()
    values = source.items[:count] + [other] * (count - len(source.items))
    if count < len(starred):
        remaining, trailing = source.items[count:], len(starred) - count - 1
        if source.rest is None and len(remaining) >= trailing:
            split = len(remaining) - trailing
            values += [Seq("list", remaining[:split], None, m.context), *remaining[split:]]
        else:
            other = join_all([*remaining, other])
            values += [Seq("list", [], other, m.context), *[other] * trailing]
    for element, value in zip(target.elements, values, strict=True):
        assign(m, element.value, value)
