"""Reading and writing `owner.name`."""

from dataclasses import replace

from vmapguard_lint.events import Spot
from vmapguard_lint.flow.core.callables import Descriptor, Function, Native, Partial, Transformed, Wrapped
from vmapguard_lint.flow.core.data import Seq, Tensor
from vmapguard_lint.flow.core.hierarchy import all_fields, find_member
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.lattice import join_all, widen
from vmapguard_lint.flow.core.objects import Class, Either, External, Instance, Invocation, Namespace, Super
from vmapguard_lint.flow.core.values import NONE, TEXT, Value
from vmapguard_lint.flow.models import externals, layers, tensor_members
from vmapguard_lint.flow.python import variables


def read(interp: Interpreter, owner: Value, name: str, spot: Spot) -> Value:
    match owner:
        case Namespace() | External():
            return variables.member(interp, owner, name)
        case Instance() | Function() if name in owner.attributes:
            return owner.attributes[name]
        case Instance() if name == "__class__":
            return owner.cls
        case Instance() if name == "__dict__":
            return interp.call(External("builtins.vars"), Invocation(spot, (owner,)))
        case Descriptor(kind="property") if name == "setter":
            return Native(lambda call: replace(owner, setter=call.get(0)))
        case Instance() | Seq() if owner.cls is not None:
            if isinstance(owner, Seq) and name in (fields := all_fields(owner.cls)[: len(owner.items)]):
                return owner.items[fields.index(name)]
            if (found := find_member(owner.cls, name)) is not None:
                value = _bind(interp, found, owner, spot)
                is_cached = isinstance(found, Descriptor) and found.kind == "cached_property"
                if is_cached and isinstance(owner, Instance):
                    interp.assign(owner, name, value, spot, "attribute")
                return value
        case Class() if (found := find_member(owner, name)) is not None:
            return _bind(interp, found, owner, spot)
        case Class() | Function() if name == "__name__":
            return TEXT
        case Super(receiver=receiver):
            cls = receiver.cls if isinstance(receiver, Instance) else receiver
            if found := find_member(cls, name, after=owner.after):
                return _bind(interp, found, receiver, spot)
            return externals.member(interp, receiver, name, spot)
        case Either():
            return join_all(read(interp, option, name, spot) for option in owner.options if option != NONE)
    return externals.member(interp, owner, name, spot)


def write(interp: Interpreter, owner: Value, name: str, value: Value, spot: Spot) -> None:
    match owner:
        case Instance() if name == "__class__":
            owner.cls = value if isinstance(value, Class) else External("an unknown class")
        case Instance() if (setter := _setter(owner, name)) is not None:
            interp.call(setter, Invocation(spot, (owner, value)))
        case Instance():
            layers.note_change(interp, owner, name, value)
            interp.assign(owner, name, value, spot, "attribute")
        case Function():
            place = f"the attribute `{name}`"
            owner.attributes[name] = interp.stored(widen(value), owner.scope.created_in, spot, place)
        case Tensor():
            tensor_members.write(interp, owner, name, value, spot)
        case Class() | Namespace():
            scope = owner.body if isinstance(owner, Class) else variables.module_scope(interp, owner.module)
            interp.assign(scope, name, value, spot, "attribute")
        case Either():
            with interp.on_branch():
                for option in owner.options:
                    write(interp, option, name, value, spot)


def _setter(owner: Instance, name: str) -> Value | None:
    found = find_member(owner.cls, name)
    return found.setter if isinstance(found, Descriptor) else None


def _bind(interp: Interpreter, found: Value, receiver: Value, spot: Spot) -> Value:
    """What a member of a class becomes when it is read from the class or from an instance."""
    on_class = isinstance(receiver, Class)
    match found:
        case Descriptor(kind="staticmethod"):
            return found.function
        case Descriptor(kind="classmethod"):
            cls = receiver.cls if isinstance(receiver, Instance) else receiver
            return Partial(found.function, Invocation(spot, (cls,)))
        case Descriptor() if not on_class:
            return interp.call(found.function, Invocation(spot, (receiver,)))
        case Function() | Transformed() | Wrapped() if not on_class:
            return Partial(found, Invocation(spot, (receiver,)))
    return found
