"""Remedies that the project has applied, so that the ops which they mend are no longer reported."""

import re

from pytest_vmapguard.catalog import Cause, Effect
from vmapguard_lint.flow.core.context import RunContext
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.lattice import leaves
from vmapguard_lint.flow.core.objects import External, Invocation, Manager
from vmapguard_lint.flow.core.values import FALSE, NONE, Value
from vmapguard_lint.flow.models.declaring import model

_FUSED_ATTENTION = "scaled_dot_product"
_FAST_PATH = "_native_multi_head_attention|_transformer_encoder_layer_fwd"
_ANY_OP = "aten::"
_REGISTRARS = ("register_vmap", "repair", "repaired", "FuncTorchBatched")


def is_avoided(interp: Interpreter, context: RunContext, op: str) -> bool:
    return any(re.search(pattern, op) for pattern in (*context.avoided, *interp.avoided))


def is_remedied(interp: Interpreter, context: RunContext, effect: Effect) -> bool:
    if effect.cause not in (None, Cause.NO_RULE):
        return False
    op = effect.op or _ANY_OP
    if is_avoided(interp, context, op):
        return True
    named = re.compile(rf"""aten(::|\.){re.escape(op.removeprefix(_ANY_OP).partition(".")[0])}\b""")
    return op != _ANY_OP and any(
        named.search(module.source.text) for module in interp.project.mentioning(*_REGISTRARS)
    )


@model("torch.nn.attention", "sdpa_kernel")
@model("torch.backends.cuda", "sdp_kernel")
def _choose_attention(interp: Interpreter, call: Invocation) -> Value:
    chosen = leaves(call.get(0, "backends"))
    has_flash = any(isinstance(backend, External) and "FLASH" in backend.name for backend in chosen)
    return Manager({} if has_flash else {"avoided": (*interp.context.avoided, _FUSED_ATTENTION)})


@model("torch.backends.cuda", "enable_flash_sdp")
def _enable_flash(interp: Interpreter, call: Invocation) -> Value:
    interp.avoided += [_FUSED_ATTENTION] * (call.get(0, "enabled") == FALSE)
    return NONE


@model("torch.backends.mha", "set_fastpath_enabled")
def _enable_fast_path(interp: Interpreter, call: Invocation) -> Value:
    interp.avoided += [_FAST_PATH] * (call.get(0, "value") == FALSE)
    return NONE


@model("pytest_vmapguard.batching", "repaired")
def _repaired(interp: Interpreter, call: Invocation) -> Value:
    return Manager({} if call.values else {"avoided": (_ANY_OP,)})


@model("pytest_vmapguard.batching", "repair")
def _repair(interp: Interpreter, call: Invocation) -> Value:
    interp.avoided += [] if call.values else [_ANY_OP]
    return interp.unknown()
