"""Context managers that change what the code in their block does. Each is also a decorator."""

from functools import partial

from vmapguard_lint.flow.library.registry import model, named_model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Class, Instance, Invocation, Manager, Native, Wrapped
from vmapguard_lint.flow.values import FALSE, NONE, NUMBER, TRUE, Const, Value


@named_model("torch", "no_grad", "enable_grad", "inference_mode", "set_grad_enabled")
def _grad_mode(name: str, _: Machine, call: Invocation) -> Value:
    enabled = call.get(0, "mode") if name == "set_grad_enabled" else TRUE if name == "enable_grad" else FALSE
    changes = {"no_grad": enabled == FALSE}
    is_bare_decorator = name != "set_grad_enabled" and call.positional and not isinstance(call.get(0), Const)
    return Wrapped(call.get(0), changes) if is_bare_decorator else Manager(changes)


@model("torch", "compile")
def _compile(m: Machine, call: Invocation) -> Value:
    compiled = call.get(0, "model", default=NONE)
    if compiled == NONE:
        return Native(partial(_compile, m))
    # A module or a class must keep its attributes.
    return compiled if isinstance(compiled, (Instance, Class)) else Wrapped(compiled, {"is_traced": True})


@model("torch", "is_grad_enabled")
def _is_grad_enabled(m: Machine, _: Invocation) -> Value:
    return FALSE if m.context.no_grad else NUMBER  # The caller, which is not in view, may have turned it off.


@model("torch", "autocast")
@model("torch.amp", "autocast")
@model("torch.profiler", "record_function")
def _neutral(_: Machine, __: Invocation) -> Value:
    return Manager({})
