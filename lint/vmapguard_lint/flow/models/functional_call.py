"""Calling a module with other tensors in place of its parameters and buffers."""

from dataclasses import replace

from vmapguard_lint.flow.core.data import Dict, Seq, Tensor
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.lattice import leaves, map_leaves
from vmapguard_lint.flow.core.objects import Instance, Invocation, Native
from vmapguard_lint.flow.core.protocols import any_item, items_of
from vmapguard_lint.flow.core.values import NONE, Const, Data, Value
from vmapguard_lint.flow.models import layers
from vmapguard_lint.flow.models.declaring import model, named_model
from vmapguard_lint.flow.models.module_methods import modules_of


@model("torch.func", "functional_call")
def _functional_call(interp: Interpreter, call: Invocation) -> Value:
    args, kwargs = call.get(2, "args", default=Seq("tuple", [])), call.get(3, "kwargs", default=NONE)
    given = args if isinstance(args, Seq) and args.kind == "tuple" else Seq("tuple", [args])
    if isinstance(args, Data) and (not isinstance(args, Tensor) or args.opaque):
        given = Seq("tuple", [], args)  # One argument, or a tuple of them.
    keywords = {str(key): value for key, value in kwargs.entries.items()} if isinstance(kwargs, Dict) else {}
    more_keywords = kwargs != NONE and not (isinstance(kwargs, Dict) and kwargs.rest is None)
    inner = Invocation(call.spot, tuple(given.items), keywords, given.rest, more_keywords)
    return _call_with_state(interp, call.get(0, "module"), call.get(1, "parameter_and_buffer_dicts"), inner)


@model("torch.func", "stack_module_state")
def _stack_module_state(interp: Interpreter, call: Invocation) -> Value:
    first = next(iter(items_of(interp, call.get(0, "models"), call.spot).members), None)
    module = first if isinstance(first, Instance) else None
    return Seq(
        "tuple", [Dict({}, replace(tensor, module=module), interp.context) for tensor in _fresh_state()]
    )


@named_model("torch.func", "make_functional", "make_functional_with_buffers", "combine_state_for_ensemble")
def _make_functional(name: str, interp: Interpreter, call: Invocation) -> Value:
    """functorch's stateless modules take their state as leading arguments."""
    module = any_item(interp, call.get(0), call.spot) if name.startswith("combine") else call.get(0, "model")
    count = 1 if name == "make_functional" else 2

    def stateless(given: Invocation) -> Value:
        return _call_with_state(
            interp, module, Seq("tuple", list(given.positional[:count])), given.without(count)
        )

    return Seq("tuple", [Native(stateless), *(Seq("tuple", [], tensor) for tensor in _fresh_state()[:count])])


def _fresh_state() -> list[Tensor]:
    return [Tensor(role="parameter", sources=frozenset({object()})), Tensor(role="buffer")]


def _call_with_state(interp: Interpreter, module: Value, state: Value, call: Invocation) -> Value:
    interp.use(state)
    state = map_leaves(
        lambda leaf: interp.unknown() if leaf == NONE else leaf, state
    )  # It turns statistics off.
    parts = modules_of(module)
    saved = [{name: v for name, v in part.attributes.items() if _holds_state(v)} for part in parts]
    for source in state.members if isinstance(state, Seq) else [state]:
        named = source.entries if isinstance(source, Dict) else {}
        for path, tensor in named.items():
            _swap_by_path(interp, module, str(path), tensor, call)
        for unnamed in leaves(source.rest or Seq("tuple", []) if isinstance(source, Dict) else source):
            _swap_unnamed(parts, unnamed)
    try:
        return interp.call(module, call)
    finally:
        for part, attributes in zip(parts, saved, strict=True):
            part.attributes.update(attributes)


def _holds_state(value: Value) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.role for leaf in leaves(value))


def _in_place_of(old: Tensor, new: Value) -> Tensor:
    if isinstance(new, Tensor):
        return replace(new, shape=old.shape, role=old.role, module=None, opaque=False, boolean=old.boolean)
    return replace(old, maybe=new.maybe) if isinstance(new, Data) else old


def _swap_unnamed(parts: list[Instance], new: Value) -> None:
    """The state of one submodule, or of a module of another class, replaces only some of the whole."""
    if parts and isinstance(new, Tensor) and new.module is not None:
        if new.module in parts:
            parts = modules_of(new.module)
        elif new.module.cls != parts[0].cls:
            new = replace(new, role="selection")
    for part in parts:
        _swap_by_role(part, new)


def _swap_by_role(module: Instance, new: Value) -> None:
    """Tensors under names that are not known are taken for parameters, unless they came from buffers."""
    role = new.role if isinstance(new, Tensor) else None

    def swap(old: Value) -> Value:
        if not isinstance(old, Tensor) or not old.role or not isinstance(new, Data):
            return old
        if old.role == (role or "parameter"):
            return _in_place_of(old, new)
        return replace(old, maybe=old.maybe | new.maybe) if role in (None, "selection") else old

    module.attributes.update(
        {n: map_leaves(swap, v) for n, v in module.attributes.items() if _holds_state(v)}
    )


def _swap_by_path(interp: Interpreter, module: Value, path: str, new: Value, call: Invocation) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        is_index = parent.isdecimal()
        module = (
            interp.operate("getitem", module, Const(int(parent)), call.spot)
            if is_index
            else interp.attribute(module, parent, call.spot)
        )
    if not isinstance(module, Instance):
        return
    if name not in module.attributes:
        name = layers.STATISTICS if name.startswith(("running_", "num_batches")) else layers.WEIGHT
    if isinstance(old := module.attributes.get(name), Tensor) and old.role:
        module.attributes[name] = _in_place_of(old, new)
