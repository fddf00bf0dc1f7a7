"""Turning what a probe or a warning has seen into a record."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter, thread_time  # By name, so that a test which mocks them does not reach us.
from typing import Any, NamedTuple

import torch

from pytest_vmapguard.dispatch import arguments, ops
from pytest_vmapguard.dispatch.patching import hidden_from_compile
from pytest_vmapguard.monitor import callsite, compiled_loops, scopes
from pytest_vmapguard.records import Fallback, Kernel


class Moment(NamedTuple):
    wall: float
    cpu: float

    def since(self, start: "Moment", device: str | None) -> float:
        """CPU time on the CPU, which other processes do not add to. For another device the CPU only waits."""
        return self.cpu - start.cpu if device == "cpu" else self.wall - start.wall


class _Purpose(threading.local):
    is_legacy = False


_purpose = _Purpose()


def now() -> Moment:
    return Moment(perf_counter(), thread_time())


class for_the_legacy_vmap:
    """A loop of `torch.vmap`'s in this block is the legacy vmap's, whose repair has called it."""

    def __enter__(self) -> None:
        self._before, _purpose.is_legacy = _purpose.is_legacy, True

    def __exit__(self, *_: object) -> None:
        _purpose.is_legacy = self._before


def report_loop(
    name: str,
    schema: ops.FunctionSchema,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    started: Moment,
    legacy: bool,
    turns: int | None = None,
    result: object = None,
    rule_declined: bool = False,
) -> None:
    """Tell the open guards and traces of a loop that began at `started` and has just ended.

    Without `turns`, it spans every vmap over an argument. An op without tensors has the device of `result`.
    """
    ended = now()
    wall = ended.wall - started.wall
    stack = callsite.CallStack()
    is_legacy = legacy or _purpose.is_legacy
    if is_legacy and stack.is_gradchecks_vmap():
        return
    tensors = arguments.tensors_in(args, kwargs)
    calls = 0 if callsite.is_retracing() else 1
    with torch._C.DisableTorchFunction():
        if turns is None:
            turns = math.prod(stack.legacy_batch_sizes()) if legacy else arguments.loop_length(tensors)
        device = arguments.device_of(tensors or arguments.tensors_in([result], {}))
        seconds = ended.since(started, device)
        found = _located(
            name, stack, legacy=is_legacy, device=device, batch_size=turns, calls=calls, seconds=seconds
        )
        if calls and (traces := scopes.traces()):
            shapes = tuple(map(arguments.shape_of, tensors))
            for trace in traces:
                trace.add(
                    Kernel(
                        name, shapes, device, found.backward, started.wall, wall, threading.get_ident(), turns
                    )
                )
    found = replace(found, rule_declined=True) if rule_declined else found
    described = partial(arguments.describe, schema, args, kwargs)
    compiled_loops.report_at_each_run(found, described)
    scopes.deliver(found, described)


@hidden_from_compile
def from_warning(name: str, *, legacy: bool, nested: bool) -> Fallback | None:
    """The record for one of torch's warnings. None if a probe has reported it, or it does not count."""
    if not nested and name in ops.probed[ops.LEGACY_KEY if legacy else ops.DECOMPOSITION_KEY]:
        return None
    stack = callsite.CallStack()
    return None if legacy and stack.is_gradchecks_vmap() else _located(name, stack, legacy=legacy)


def _located(name: str, stack: callsite.CallStack, **facts: Any) -> Fallback:
    site = stack.locate()
    file, line, function = site.user or (None, None, None)
    return Fallback(
        name,
        file,
        line,
        function,
        backward=site.backward,
        node=site.node,
        by_autograd=site.backward and site.under_engine,
        forward_located=site.forward_located,
        vmap_call=site.vmap_call,
        inside=site.inside,
        **facts,
    )
