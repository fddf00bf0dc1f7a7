"""Repairs that must come before `grad`, which would take their op apart into ones that vmap refuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.library import Library

from pytest_vmapguard.batching.rules import sequences
from pytest_vmapguard.dispatch import batch_rules, levels, ops
from pytest_vmapguard.dispatch.arguments import tensors_in
from pytest_vmapguard.dispatch.patching import hidden_from_compile
from pytest_vmapguard.dispatch.unwrapping import batch_sizes

_TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
_IN_PLAIN_OPS: dict[str, Callable[..., Any]] = {
    f"aten::{kind}.input": partial(sequences.padded, step) for kind, step in sequences.STEPS.items()
}


def register_before_grad(library: Library, op: ops.OpOverload) -> None:
    """Does nothing for most ops, or before torch 2.9, where the transforms' own kernel cannot be reached."""
    in_plain_ops = _IN_PLAIN_OPS.get(op.name())
    if in_plain_ops is None or not ops.HAS_GET_KERNEL:
        return
    go_on = ops.current_kernel(op.name(), _TRANSFORMS_KEY)

    @hidden_from_compile
    def kernel(keys: torch.DispatchKeySet, /, *args: Any) -> Any:
        is_under_grad = levels.innermost_level() not in batch_sizes()
        is_batched = any(map(levels.levels_of, tensors_in(args, {})))
        if is_under_grad and is_batched and not batch_rules.is_autocast_on(args[0].device):
            return in_plain_ops(*args)
        return go_on(keys, *args)

    library.impl(op, kernel, _TRANSFORMS_KEY, with_keyset=True)
