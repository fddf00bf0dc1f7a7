"""Context managers that change what the code in their block does. Each is also a decorator."""

from functools import partial

from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.objects import Class, Instance, Invocation, Manager, Native, Wrapped
from vmapguard_lint.flow.core.values import FALSE, NONE, NUMBER, TRUE, Const, Value
from vmapguard_lint.flow.models.declaring import model, named_model


@named_model("torch", "no_grad", "enable_grad", "inference_mode", "set_grad_enabled")
def _grad_mode(name: str, _: Interpreter, call: Invocation) -> Value:
    enabled = call.get(0, "mode") if name == "set_grad_enabled" else TRUE if name == "enable_grad" else FALSE
    changes = {"no_grad": enabled == FALSE}
    is_bare_decorator = name != "set_grad_enabled" and call.positional and not isinstance(call.get(0), Const)
    return Wrapped(call.get(0), changes) if is_bare_decorator else Manager(changes)


@model("torch", "compile")
def _compile(interp: Interpreter, call: Invocation) -> Value:
    compiled = call.get(0, "model", default=NONE)
    if compiled == NONE:
        return Native(partial(_compile, interp))
    # A module or a class must keep its attributes.
    return compiled if isinstance(compiled, (Instance, Class)) else Wrapped(compiled, {"is_traced": True})


@model("torch", "is_grad_enabled")
def _is_grad_enabled(interp: Interpreter, _: Invocation) -> Value:
    return (
        FALSE if interp.context.no_grad else NUMBER
    )  # The caller, which is not in view, may have turned it off.


@model("torch", "autocast")
@model("torch.amp", "autocast")
@model("torch.profiler", "record_function")
def _neutral(_: Interpreter, __: Invocation) -> Value:
    return Manager({})
