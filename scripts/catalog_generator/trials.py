"""Runs one sample under one stack of transforms, and records what falls back or raises."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch._vmap_internals import _vmap as legacy_vmap
from torch.func import grad, jvp, vjp, vmap
from torch.utils._pytree import tree_map_only

from catalog_generator.listener import Listener, listening
from catalog_generator.samples import BUFFERS, CALL, Operands, Sample, Slot, tensors_in, unpack
from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.outcomes import Cause, Stack
from pytest_vmapguard.catalog.recognizing import kind_of, named_op
from pytest_vmapguard.catalog.spellings import Effect

BATCH = 2
MOST_COMBINED = 5

Operand = TypeVar("Operand")


@dataclass(frozen=True)
class Trial:
    sample: Sample
    stack: Stack
    batched: tuple[Slot, ...] = ()
    differentiated: tuple[Slot, ...] = ()
    randomness: str = "error"

    def call(self) -> Call:
        return replace(self.sample.describe(self.batched, self.differentiated), randomness=self.randomness)


@dataclass(frozen=True)
class Record:
    effects: frozenset[Effect]
    """One error, or any number of fallbacks."""
    finished: bool = True
    """False if the call went through and its derivative then failed, as where torch has none."""


def run(trial: Trial) -> Record | None:
    """None if the call failed for a reason that says nothing about batching."""
    with listening() as listener:
        return _Run(trial, listener).record()


def subsets(operands: Sequence[Operand]) -> list[tuple[Operand, ...]]:
    """The largest first. Of many operands, only all of them, all but one, and each alone."""
    count = len(operands)
    sizes = range(count, 0, -1) if count <= MOST_COMBINED else (count, count - 1, 1)
    return [subset for size in sizes for subset in itertools.combinations(operands, size)] or [()]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return (
        function(value) if isinstance(value, torch.Tensor) else tree_map_only(torch.Tensor, function, value)
    )


class _Run:
    """Has a method for each stack, named after it."""

    def __init__(self, trial: Trial, listener: Listener) -> None:
        self.trial = trial
        self.listener = listener
        self.found: set[Effect] = set()
        self.prepared = False
        self.backward = False
        self.slots = trial.sample.tensor_slots()

    def record(self) -> Record | None:
        try:
            getattr(self, self.trial.stack.name.lower())()
        except Exception as error:
            return self._record_error(str(error)) if self.prepared else None
        self._read_warnings()
        return Record(frozenset(self.found))

    def vmap(self) -> None:
        self._map(vmap, self._call, randomness=self.trial.randomness)

    def legacy(self) -> None:
        self._map(legacy_vmap, self._call)

    def vmap_grad(self) -> None:
        # Not vjp: under grad the backward pass runs inside the transform, which splits composite ops.
        def gradient(operands: Operands, scale: torch.Tensor) -> None:
            function, primals = self._differentiable(operands)
            grad(lambda each: sum((output * scale).sum().real for output in function(each)))(primals)

        self._map(vmap, gradient, randomness=self.trial.randomness)

    def jacrev(self) -> None:
        outputs, pull_back = vjp(*self._differentiable(self.trial.sample.operands))
        vmap(pull_back)([_stack(torch.ones_like(output)) for output in outputs])

    def jacrev_no_grad(self) -> None:
        with torch.no_grad():
            self.jacrev()

    def jacfwd(self) -> None:
        self._push_forward(*self._differentiable(self.trial.sample.operands))

    def hessian(self) -> None:
        function, primals = self._differentiable(self.trial.sample.operands)

        def jacobian(primals: list[torch.Tensor]) -> Any:
            outputs, pull_back = vjp(function, primals)
            return vmap(pull_back)([_stack(torch.ones_like(output)) for output in outputs])

        self._push_forward(jacobian, primals)

    def legacy_backward(self) -> None:
        function, primals = self._differentiable(self.trial.sample.operands)
        primals = [primal.clone().requires_grad_() for primal in primals]
        outputs = [output for output in function(primals)[1:] if output.requires_grad]
        cotangents = [_stack(torch.ones_like(output)) for output in outputs]
        if outputs:
            torch.autograd.grad(outputs, primals, cotangents, is_grads_batched=True, allow_unused=True)

    def _push_forward(self, function: Callable[..., Any], primals: list[torch.Tensor]) -> None:
        tangents = [_stack(torch.ones_like(primal)) for primal in primals]
        vmap(lambda each: jvp(function, (primals,), (each,)), randomness=self.trial.randomness)(tangents)

    def _map(self, transform: Callable[..., Any], body: Callable[..., Any], **options: str) -> None:
        """Runs `body(operands, scale)`. The batched `scale` lets it run when no operand is batched."""
        operands, slots = self.trial.sample.operands, self.trial.batched

        def mapped(scale: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
            body(substitute(operands, slots, list(tensors), lambda _: True), scale)
            return scale

        stacked = [_stack(tensor) for slot in slots for tensor in tensors_in(operands[slot])]
        transform(mapped, **options)(torch.ones(BATCH), *stacked)

    def _differentiable(self, operands: Operands) -> tuple[Callable[..., Any], list[torch.Tensor]]:
        """The call as a function of its differentiated tensors. A spare one makes sure that there is any."""
        slots = self.trial.differentiated

        def function(primals: list[torch.Tensor]) -> list[torch.Tensor]:
            result = self._call(substitute(operands, slots, primals[1:], is_inexact))
            return [primals[0], *filter(is_inexact, tensors_in(result))]

        tensors = [tensor for slot in slots for tensor in tensors_in(operands[slot]) if is_inexact(tensor)]
        return function, [torch.ones(()), *tensors]

    def _call(self, operands: Operands, _scale: torch.Tensor | None = None) -> Any:
        # Operands are copied so that they may be changed in place. A module's own buffers are not.
        copied = [slot for slot in self.slots if slot != BUFFERS or slot in self.trial.batched]
        operands = operands | {slot: map_tensors(torch.clone, operands[slot]) for slot in copied}
        function = self.trial.sample.prepare(operands)
        self.listener.take()
        self.prepared = True
        args, kwargs = unpack(operands, CALL)
        result = function(*args, **kwargs)
        self._read_warnings()
        self.backward = True
        return result

    def _read_warnings(self) -> None:
        # Forward mode computes tangents during the call, and nothing else is batched there.
        backward = self.backward or self.trial.stack in (Stack.JACFWD, Stack.HESSIAN)
        self.found.update(Effect(None, op, backward) for op in self.listener.take())

    def _record_error(self, message: str) -> Record | None:
        cause = kind_of(message)
        if cause is None:
            return Record(frozenset(self.found), finished=False) if self.backward else None
        named = named_op(message) if cause is Cause.NO_RULE and "aten::" in message else None
        return Record(frozenset({Effect(cause, named, self.backward)}))


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _stack(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor] * BATCH)


def substitute(
    operands: Operands, slots: tuple[Slot, ...], tensors: list[torch.Tensor], where: Callable[..., bool]
) -> Operands:
    """The operands with the next of `tensors` for each tensor in `slots` that `where` accepts."""
    supply = iter(tensors)

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        return next(supply) if where(tensor) else tensor

    return operands | {slot: map_tensors(swap, operands[slot]) for slot in slots}
