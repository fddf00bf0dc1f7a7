"""Remedies that the project has applied, so that the ops which they mend are no longer reported."""

import re

from pytest_vmapguard.catalog import Cause, Effect
from vmapguard_lint.flow.context import Context
from vmapguard_lint.flow.lattice import leaves
from vmapguard_lint.flow.library.registry import model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import External, Invocation, Manager
from vmapguard_lint.flow.values import FALSE, NONE, Value

_FUSED_ATTENTION = "scaled_dot_product"
_FAST_PATH = "_native_multi_head_attention|_transformer_encoder_layer_fwd"
_ANY_OP = "aten::"
_REGISTRARS = ("register_vmap", "repair", "repaired", "FuncTorchBatched")


def is_avoided(m: Machine, context: Context, op: str) -> bool:
    return any(re.search(pattern, op) for pattern in (*context.avoided, *m.avoided))


def is_mended(m: Machine, context: Context, effect: Effect) -> bool:
    if effect.cause not in (None, Cause.NO_RULE):
        return False
    op = effect.op or _ANY_OP
    if is_avoided(m, context, op):
        return True
    named = re.compile(rf"""aten(::|\.){re.escape(op.removeprefix(_ANY_OP).partition(".")[0])}\b""")
    return op != _ANY_OP and any(
        named.search(module.source.text) for module in m.project.mentioning(*_REGISTRARS)
    )


@model("torch.nn.attention", "sdpa_kernel")
@model("torch.backends.cuda", "sdp_kernel")
def _choose_attention(m: Machine, call: Invocation) -> Value:
    chosen = leaves(call.get(0, "backends"))
    has_flash = any(isinstance(backend, External) and "FLASH" in backend.name for backend in chosen)
    return Manager({} if has_flash else {"avoided": (*m.context.avoided, _FUSED_ATTENTION)})


@model("torch.backends.cuda", "enable_flash_sdp")
def _enable_flash(m: Machine, call: Invocation) -> Value:
    m.avoided += [_FUSED_ATTENTION] * (call.get(0, "enabled") == FALSE)
    return NONE


@model("torch.backends.mha", "set_fastpath_enabled")
def _enable_fast_path(m: Machine, call: Invocation) -> Value:
    m.avoided += [_FAST_PATH] * (call.get(0, "value") == FALSE)
    return NONE


@model("pytest_vmapguard.batching", "repaired")
def _repaired(m: Machine, call: Invocation) -> Value:
    return Manager({} if call.values else {"avoided": (_ANY_OP,)})


@model("pytest_vmapguard.batching", "repair")
def _repair(m: Machine, call: Invocation) -> Value:
    m.avoided += [] if call.values else [_ANY_OP]
    return m.unknown()
