"""Reading and writing `owner.name`."""

from dataclasses import replace

from vmapguard_lint.flow import library
from vmapguard_lint.flow.containers import set_attribute
from vmapguard_lint.flow.events import Escape, Spot
from vmapguard_lint.flow.hierarchy import all_fields, find_member
from vmapguard_lint.flow.lattice import join_all, vague
from vmapguard_lint.flow.library import layers, tensor_members
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import (
    Class,
    Descriptor,
    Either,
    External,
    Function,
    Instance,
    Invocation,
    Namespace,
    Native,
    Partial,
    Super,
    Transformed,
    Wrapped,
)
from vmapguard_lint.flow.python import names
from vmapguard_lint.flow.values import NONE, TEXT, Seq, Tensor, Value


def read(m: Machine, owner: Value, name: str, spot: Spot) -> Value:
    match owner:
        case Namespace() | External():
            return names.member(m, owner, name)
        case Instance() | Function() if name in owner.attributes:
            return owner.attributes[name]
        case Instance() if name == "__class__":
            return owner.cls
        case Instance() if name == "__dict__":
            return m.call(External("builtins.vars"), Invocation(spot, (owner,)))
        case Descriptor(kind="property") if name == "setter":
            return Native(lambda call: replace(owner, setter=call.get(0)))
        case Instance() | Seq() if owner.cls is not None:
            if isinstance(owner, Seq) and name in (fields := all_fields(owner.cls)[: len(owner.items)]):
                return owner.items[fields.index(name)]
            if (found := find_member(owner.cls, name)) is not None:
                value = _bind(m, found, owner, spot)
                if (
                    isinstance(owner, Instance)
                    and isinstance(found, Descriptor)
                    and found.kind == "cached_property"
                ):
                    set_attribute(m, owner, name, value, spot)
                return value
        case Class() if (found := find_member(owner, name)) is not None:
            return _bind(m, found, owner, spot)
        case Class() | Function() if name == "__name__":
            return TEXT
        case Super(receiver=receiver):
            cls = receiver.cls if isinstance(receiver, Instance) else receiver
            found = find_member(cls, name, after=owner.after)
            return (
                library.member(m, receiver, name, spot) if found is None else _bind(m, found, receiver, spot)
            )
        case Either():
            return join_all(read(m, option, name, spot) for option in owner.options if option != NONE)
    return library.member(m, owner, name, spot)


def write(m: Machine, owner: Value, name: str, value: Value, spot: Spot) -> None:
    match owner:
        case Instance() if name == "__class__":
            owner.cls = value if isinstance(value, Class) else External("an unknown class")
        case Instance() if (setter := _setter(owner, name)) is not None:
            m.call(setter, Invocation(spot, (owner, value)))
        case Instance():
            layers.note_change(m, owner, name, value)
            set_attribute(m, owner, name, value, spot)
        case Function():
            escape = Escape(spot=spot, place=f"the attribute `{name}`")
            owner.attributes[name] = m.stored(vague(value), owner.scope.born, escape)
        case Tensor():
            tensor_members.write(m, owner, name, value, spot)
        case Class() | Namespace():
            scope = owner.body if isinstance(owner, Class) else names.module_scope(m, owner.module)
            value = m.stored(value, scope.born, Escape(spot=spot, place=f"the attribute `{name}`"))
            scope.names[name] = m.overwritten(scope.born, scope.names.get(name), value)
        case Either():
            with m.within(guesses=m.guess()):
                for option in owner.options:
                    write(m, option, name, value, spot)


def _setter(owner: Instance, name: str) -> Value | None:
    found = find_member(owner.cls, name)
    return found.setter if isinstance(found, Descriptor) else None


def _bind(m: Machine, found: Value, receiver: Value, spot: Spot) -> Value:
    """What a member of a class becomes when it is read from the class or from an instance."""
    on_class = isinstance(receiver, Class)
    match found:
        case Descriptor(kind="staticmethod"):
            return found.function
        case Descriptor(kind="classmethod"):
            cls = receiver.cls if isinstance(receiver, Instance) else receiver
            return Partial(found.function, Invocation(spot, (cls,)))
        case Descriptor() if not on_class:
            return m.call(found.function, Invocation(spot, (receiver,)))
        case Function() | Transformed() | Wrapped() if not on_class:
            return Partial(found, Invocation(spot, (receiver,)))
    return found
