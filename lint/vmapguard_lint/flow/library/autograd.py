"""`torch.autograd`: what the transforms forbid of it, and its own batched backward passes."""

from dataclasses import replace
from typing import Literal

from vmapguard_lint.flow.context import DIFFERENTIATING, FUNCTORCH_BATCHING, REVERSE, Level, Mode
from vmapguard_lint.flow.events import AutogradCall
from vmapguard_lint.flow.lattice import sure_levels, tensors
from vmapguard_lint.flow.library import derivatives, factories, results
from vmapguard_lint.flow.library.entering import run_under
from vmapguard_lint.flow.library.registry import model, named_model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Invocation, Transformed
from vmapguard_lint.flow.values import FALSE, NONE, TRUE, Backward, Const, Seq, Tensor, Unknown, Value

Feature = Literal["backward", "requires_grad", "checkpoint", "functional"]


_REVERSE = Const("reverse-mode")


def _forbid(m: Machine, call: Invocation, feature: Feature, operation: str) -> bool:
    is_forbidden = m.context.has(FUNCTORCH_BATCHING)
    if is_forbidden:
        m.emit(AutogradCall(spot=call.spot, feature=feature, operation=operation), *call.values)
    return is_forbidden


@model("torch.Tensor", "backward")
@model("torch.autograd", "backward")
def _backward(m: Machine, call: Invocation) -> Value:
    m.use(*call.values)
    receiver = call.get(0)
    if not (isinstance(receiver, Tensor) and receiver.opaque and len(call.positional) > 1):
        _forbid(m, call, "backward", "`backward()`")
    return NONE


@named_model("torch.Tensor", "requires_grad_", "retain_grad")
def _require_grad(name: str, m: Machine, call: Invocation) -> Value:
    tensor = call.get(0)
    _forbid(m, call, "requires_grad", f"`{name}()`")
    if name == "retain_grad" or not isinstance(tensor, (Tensor, Unknown)):
        return NONE
    if call.get(1, "requires_grad", default=TRUE) != TRUE:
        m.has_frozen_parameters = True
        changed = tensor.detached() if isinstance(tensor, Tensor) else tensor
    else:
        changed = replace(factories.as_leaf(tensor), opaque=not isinstance(tensor, Tensor) or tensor.opaque)
    results.rebind(m, tensor, changed)
    return changed


@model("torch.Tensor", "register_hook")
def _register_hook(m: Machine, call: Invocation) -> Value:
    if sure_levels(call.get(0)) and not m.context.has(DIFFERENTIATING):
        _forbid(m, call, "requires_grad", "`register_hook()`")
    return m.unknown()


@model("torch.autograd", "grad")
def _grad(m: Machine, call: Invocation) -> Value:
    outputs, inputs = call.get(0, "outputs"), call.get(1, "inputs")
    cotangents = call.get(2, "grad_outputs", default=NONE)
    m.use(outputs, inputs, cotangents)
    wanted = frozenset().union(*(tensor.sources for tensor in tensors(inputs) if tensor.role != "selection"))
    ends = tensors(inputs) if all(tensor.tape for tensor in tensors(inputs)) else []
    if sure_levels(outputs) and not m.context.has(REVERSE):
        _forbid(m, call, "backward", "`torch.autograd.grad` of a batched output")
    elif call.get(7, "is_grads_batched", default=FALSE) == TRUE:
        is_known = any(tensor.tape for tensor in tensors(outputs))
        reason = (
            "followed back from its outputs" if is_known else "the graph of its outputs is built elsewhere"
        )
        m.note_site(call.spot, "is_grads_batched", is_known, reason)
        results.run_backward(outputs, Backward(wanted, legacy_at=call.spot), ends)
    elif levels := sure_levels(cotangents) & m.context.mapping:
        is_legacy = any(level.mode is Mode.LEGACY_VMAP for level in levels)
        no_grad = call.get(4, "create_graph", default=FALSE) != TRUE
        results.run_backward(outputs, Backward(wanted, no_grad, call.spot if is_legacy else None), ends)
    gradient = results.derive(m, [outputs, cotangents], differentiable=False)
    if call.get(6, "allow_unused", default=FALSE) != FALSE:
        return Seq("tuple", [], m.unknown())
    return Seq("tuple", [], replace(gradient, maybe=m.context.mapping))


@named_model("torch.autograd.functional", "jacobian", "hessian", "vjp", "jvp", "vhp", "hvp")
def _functional(name: str, m: Machine, call: Invocation) -> Value:
    if _forbid(m, call, "functional", f"`torch.autograd.functional.{name}`"):
        return m.unknown()
    if name not in ("jacobian", "hessian") or call.get(4, "vectorize", default=FALSE) != TRUE:
        return m.unknown()
    level = Level(Mode.AUTOGRAD, f"{name}(vectorize=True)")
    inputs = derivatives.track(m, call.get(1, "inputs"), level, True)
    given = inputs if isinstance(inputs, Seq) else Seq("tuple", [inputs])
    arguments = Invocation(call.spot, tuple(given.items), rest=given.rest)
    output = run_under(m, Transformed("vectorize", call.get(0, "func"), call), level, arguments)
    is_plain = name == "jacobian" and call.get(5, "strategy", default=_REVERSE) == _REVERSE
    results.run_backward(output, Backward(frozenset({level}), legacy_at=call.spot, is_plain=is_plain))
    return m.unknown()


@named_model("torch.utils.checkpoint", "checkpoint", "checkpoint_sequential")
def _checkpoint(name: str, m: Machine, call: Invocation) -> Value:
    """The reentrant form is an old-style autograd.Function; the other needs hooks that grad refuses."""
    if call.get(None, "use_reentrant", default=TRUE) in (TRUE, NONE) or m.context.has(REVERSE):
        _forbid(m, call, "checkpoint", f"`{name}`")
    if name == "checkpoint_sequential":
        return m.call(call.get(0, "functions"), call.given(call.get(2, "input")))
    options = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug")
    return m.call(call.get(0, "function"), call.without(1, *options))
