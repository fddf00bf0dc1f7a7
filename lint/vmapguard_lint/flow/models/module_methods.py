"""The methods that every `torch.nn.Module` has."""

from dataclasses import replace

from vmapguard_lint.events import AutogradCall
from vmapguard_lint.flow.core.containers import extend
from vmapguard_lint.flow.core.data import Dict, Seq, Tensor, is_batched
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.lattice import join_all, tensors
from vmapguard_lint.flow.core.objects import External, Instance, Invocation, Native
from vmapguard_lint.flow.core.values import FALSE, NONE, TEXT, TRUE, Value, text
from vmapguard_lint.flow.models import derived, layers
from vmapguard_lint.flow.models.declaring import model, named_model
from vmapguard_lint.flow.models.layers import HOOKS, ITEMS, MODULE, PRE_HOOKS


def modules_of(value: Value) -> list[Instance]:
    return layers.descendants(value) if isinstance(value, Instance) else []


def state_of(interp: Interpreter, module: Value, role: str | None) -> Tensor:
    """What a module's parameters, or its buffers, or with no role both, have in common."""
    held = [t for part in modules_of(module) for t in tensors(*part.attributes.values()) if t.role]
    common = join_all(t for t in held if role in (None, t.role))
    known = common if isinstance(common, Tensor) else Tensor(maybe=interp.context.mapping)
    known = replace(known, module=module if isinstance(module, Instance) else None)
    return replace(known, shape=None, role="parameter" if role == "parameter" else "buffer" if role else None)


@model(MODULE, "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "to_empty", "share_memory")
@model(MODULE, "zero_grad", "compile")
@model("torch.nn.utils", "weight_norm")
@model("torch.nn.utils.parametrizations", "weight_norm")
def _unchanged(_: Interpreter, call: Invocation) -> Value:
    return call.get(0)


@model(MODULE, "load_state_dict")
def _load_state(interp: Interpreter, call: Invocation) -> Value:
    if call.get(3, "assign", default=FALSE) == FALSE:
        state = call.get(1, "state_dict")
        derived.check_write(
            interp, state_of(interp, call.get(0), None), [state], call.spot, "`load_state_dict`"
        )
    return interp.unknown()


@model("torch.nn.utils", "vector_to_parameters")
def _load_vector(interp: Interpreter, call: Invocation) -> Value:
    if is_batched(vector := call.get(0, "vec")):
        operation = "`vector_to_parameters`, which assigns to `.data`,"
        interp.emit(AutogradCall(spot=call.spot, feature="state", operation=operation), vector)
    return NONE


@model(MODULE, "requires_grad_")
def _set_requires_grad(interp: Interpreter, call: Invocation) -> Value:
    for part in modules_of(call.get(0)) if call.get(1, "requires_grad", default=TRUE) != TRUE else ():
        interp.has_frozen_parameters = True
        frozen = {name: t for name, t in part.attributes.items() if isinstance(t, Tensor) and t.role}
        part.attributes.update({name: replace(t, sources=frozenset()) for name, t in frozen.items()})
    return call.get(0)


@model(MODULE, "eval")
def _eval(interp: Interpreter, call: Invocation) -> Value:
    interp.call_method(call.get(0), "train", call.given(FALSE))
    return call.get(0)


@model(MODULE, "train")
def _train(interp: Interpreter, call: Invocation) -> Value:
    module, mode = call.get(0), call.get(1, "mode", default=TRUE)
    interp.set_attribute(module, "training", mode, call.spot)
    for child in list(layers.children(module)) if isinstance(module, Instance) else ():
        if module not in layers.descendants(child):
            interp.call_method(child, "train", call.given(mode))
    return module


@named_model(MODULE, "parameters", "named_parameters", "buffers", "named_buffers")
def _state(name: str, interp: Interpreter, call: Invocation) -> Value:
    tensor = state_of(interp, call.get(0), "parameter" if "parameters" in name else "buffer")
    return Seq("iterator", [], Seq("tuple", [TEXT, tensor]) if name.startswith("named") else tensor)


@model(MODULE, "state_dict")
def _state_dict(interp: Interpreter, call: Invocation) -> Value:
    return Dict({}, replace(state_of(interp, call.get(0), None), sources=frozenset()), interp.context)


@named_model(MODULE, "modules", "named_modules", "children", "named_children")
def _submodules(name: str, _: Interpreter, call: Invocation) -> Value:
    module = call.get(0)
    found = (
        list(layers.children(module))
        if "children" in name and isinstance(module, Instance)
        else modules_of(module)
    )
    return Seq(
        "iterator", [Seq("tuple", [TEXT, part]) if name.startswith("named") else part for part in found]
    )


@model(MODULE, "apply")
def _apply(interp: Interpreter, call: Invocation) -> Value:
    for part in modules_of(call.get(0)):
        interp.call(call.get(1, "fn"), call.given(part))
    return call.get(0)


@named_model(MODULE, "register_buffer", "register_parameter", "register_module", "add_module")
def _register(name: str, interp: Interpreter, call: Invocation) -> Value:
    module, key, value = call.get(0), text(call.get(1, "name")), call.get(2, "tensor", "param", "module")
    if name == "register_buffer" and isinstance(value, Tensor):
        value = replace(value, role="buffer")
    items = module.attributes.get(ITEMS) if isinstance(module, Instance) else None
    if name.endswith("module") and isinstance(items, Seq):
        extend(interp, items, Seq("list", [value]), call.spot)
    if isinstance(module, Instance):  # Under a name that is not known, it must still follow eval().
        module.attributes[key or f"<{len(module.attributes)}>"] = value
    return NONE


@named_model(MODULE, "register_forward_hook", "register_forward_pre_hook")
def _register_hook(name: str, interp: Interpreter, call: Invocation) -> Value:
    module, kind = call.get(0), PRE_HOOKS if "pre" in name else HOOKS
    if not isinstance(module, Instance):
        return interp.unknown()
    hooks = module.attributes.setdefault(kind, Seq("list", [], None, module.created_in))
    interp.call_method(hooks, "append", call.given(call.get(1, "hook")))
    remove = Native(lambda _: module.attributes.pop(kind, NONE))
    return Instance(External("torch.utils.hooks.RemovableHandle"), interp.context, {"remove": remove})


@model("torch.func", "replace_all_batch_norm_modules_")
def _replace_batch_norm(_: Interpreter, call: Invocation) -> Value:
    for part in modules_of(call.get(0, "root")):
        if layers.STATISTICS in part.attributes:
            part.constructor = None
    return call.get(0, "root")
