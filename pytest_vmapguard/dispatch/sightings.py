"""Turning what a probe or a warning has seen into a record."""

import math
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from pytest_vmapguard import scopes
from pytest_vmapguard.dispatch import arguments, callsite, ops
from pytest_vmapguard.dispatch.patching import hidden_from_compile
from pytest_vmapguard.records import Fallback, Kernel


def report_loop(
    name: str,
    schema: ops.FunctionSchema,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    started: float,
    legacy: bool,
) -> None:
    """Tell the open guards and traces of a loop that began at `started` and has just ended."""
    seconds = time.perf_counter() - started
    node = torch._C._current_autograd_node()
    frame = callsite.caller(node)
    if legacy and callsite.is_gradchecks_vmap(frame):
        return
    calls = 0 if callsite.is_retracing() else 1
    tensors = arguments.tensors_in(args, kwargs)
    with torch._C.DisableTorchFunction():
        turns = math.prod(callsite.legacy_batch_sizes(frame)) if legacy else arguments.loop_length(tensors)
        device = arguments.device_of(tensors)
        for scope in scopes.visible():
            if scope.trace is not None and calls:
                shapes = tuple(map(arguments.shape_of, tensors))
                thread = threading.get_ident()
                scope.trace.add(
                    Kernel(name, shapes, device, node is not None, started, seconds, thread, turns)
                )
    fallback = _located(
        name, frame, node, legacy=legacy, device=device, batch_size=turns, calls=calls, seconds=seconds
    )
    scopes.deliver(fallback, lambda: arguments.describe(schema, args, kwargs))


@hidden_from_compile
def from_warning(name: str, *, legacy: bool, nested: bool) -> Fallback | None:
    """The record for one of torch's warnings. None if a probe has reported it, or it does not count."""
    if not nested and name in ops.probed[ops.LEGACY_KEY if legacy else ops.DECOMPOSITION_KEY]:
        return None
    frame = callsite.caller()
    if legacy and callsite.is_gradchecks_vmap(frame):
        return None
    return _located(name, frame, None, legacy=legacy)


def _located(name: str, frame: FrameType, node: Any, **facts: Any) -> Fallback:
    site = callsite.locate(frame, node)
    file, line, function = site.user or (None, None, None)
    return Fallback(
        name,
        file,
        line,
        function,
        backward=node is not None or site.under_engine,
        node=None if node is None else node.name(),
        forward_located=site.forward_located,
        vmap_call=site.vmap_call,
        inside=site.inside,
        **facts,
    )
