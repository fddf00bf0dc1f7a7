"""The probe: a kernel that runs vmap's own fallback for one op, and reports that it did."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
from torch._C import _functorch

from pytest_vmapguard.dispatch import arguments, muting, ops
from pytest_vmapguard.dispatch.patching import hidden_from_compile
from pytest_vmapguard.monitor import callsite, recording, scopes

# Through `torch.ops`, torch warns on the C++ stderr at every call, and pytest holds all of it in memory.
_STDERR_LINES_PER_OP = 100


class _Running(threading.local):
    loop: str | None = None
    """The op whose fallback this thread is in."""


running = _Running()
LegacyRepair = Callable[[Sequence[Any], dict[str, Any]], Any]
"""Takes an op's args and kwargs. If it returns NotImplemented, the legacy vmap's loop runs."""
legacy_repair: Callable[[str], LegacyRepair | None] | None = None
"""Gives the repair of the op that has this name."""


class Probe:
    """Make it before registering it: it takes the kernel that the dispatcher would run now."""

    def __init__(self, name: str, schema: ops.FunctionSchema, legacy: bool) -> None:
        self._name = name
        self._schema = schema
        self._legacy = legacy
        self._fallback = ops.current_kernel(name, ops.LEGACY_KEY if legacy else ops.RULE_KEY)
        self._tensor_positions: list[int] | None = None
        self._stderr_lines = 0

    @hidden_from_compile
    def __call__(self, keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if self._tensor_positions is None:
            self._prepare()
        restored = arguments.with_numbers_wrapped(args, self._tensor_positions or ())
        repair = legacy_repair(self._name) if self._legacy and legacy_repair else None
        if repair and (result := repair(restored, kwargs)) is not NotImplemented:
            return result
        # Else a rule that is registered later would lose to this probe under `torch.compile`.
        ops.forget_python_dispatch(self._name)
        if not self._starts_loop(args, kwargs):
            return self._fallback(keyset, *restored, **kwargs)
        outer, running.loop = running.loop, self._name
        try:
            with muting.muted() if self._should_mute() else nullcontext():
                started = recording.now()
                result = self._fallback(keyset, *restored, **kwargs)
        finally:
            running.loop = outer
        recording.report_loop(
            self._name, self._schema, args, kwargs, started, self._legacy, rule_declined=bool(repair)
        )
        return result

    def _prepare(self) -> None:
        self._tensor_positions = arguments.tensor_positions(self._schema)
        if self._name in torch._library.custom_ops.OPDEFS:
            # Its kernel imports this at its first call, and those seconds are not the loop's.
            import_module("torch._dynamo")

    def _starts_loop(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        # Under nested vmaps, each turn of the inner loop falls back again: that is one event.
        if not scopes.any_wants_fallbacks() or running.loop == self._name:
            return False
        is_batched = _functorch.is_legacy_batchedtensor if self._legacy else arguments.is_batched_here
        return any(map(is_batched, arguments.tensors_in(args, kwargs)))

    def _should_mute(self) -> bool:
        if any(isinstance(scope, scopes.Capture) for scope in scopes.visible()):
            return True
        if not callsite.is_through_torch_ops():
            return False
        self._stderr_lines += 1
        return self._stderr_lines > _STDERR_LINES_PER_OP


@hidden_from_compile
def record_loop(
    op: ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any], started: recording.Moment
) -> None:
    """Report a loop that a batching rule runs itself."""
    if scopes.any_wants_fallbacks():
        recording.report_loop(op.name(), op._schema, args, kwargs, started, legacy=False, rule_declined=True)
