"""Runs one sample under one nesting of transforms, with vmap and with loops, and compares the two."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.func import jvp, vjp, vmap

from catalog_generator.samples import CALL, Operands, Sample, Slot, tensors_in, unpack
from catalog_generator.trials import is_inexact, map_tensors, substitute
from pytest_vmapguard import verify
from pytest_vmapguard.audit.derivatives import weights
from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.wrong_results import Nesting

Tensors = list[torch.Tensor]
Over = Callable[[Callable[[Tensors], Tensors]], Callable[[Tensors], Tensors]]
"""vmap or a loop, over dim 0 of every tensor in a list."""


@dataclass(frozen=True)
class Comparison:
    sample: Sample
    nesting: Nesting
    levels: tuple[tuple[Slot, ...], ...] = ()
    """The operands that each of the user's vmaps maps, from the outermost in."""
    differentiated: tuple[Slot, ...] = ()
    negative: bool = False
    """Whether the second sample of an integer tensor counts from the end, as an index may."""

    def call(self) -> Call:
        return self.sample.describe({slot for level in self.levels for slot in level}, self.differentiated)

    def maps_integers(self) -> bool:
        mapped = [self.sample.operands[slot] for level in self.levels for slot in level]
        return any(tensor.dtype == torch.int64 for tensor in tensors_in(mapped))

    def is_wrong(self) -> bool | None:
        """None if either way raises, or the loop's result is not finite or says nothing."""
        try:
            got, wanted = self._run(vmap), self._run(_loop)
        except Exception:
            return None
        if not all(each.isfinite().all() for each in wanted) or not any(each.any() for each in wanted):
            return None
        try:
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
        except AssertionError:
            return True
        return False

    def guilty_op(self) -> str | None:
        """None if each rule was right, so that the difference comes from rounding, a tie or chance."""
        with verify(allow="*") as verification:
            self._run(vmap)
        return next((mismatch.op for mismatch in verification.mismatches), None)

    def _run(self, over: Over) -> Tensors:
        def at(depth: int, operands: Operands) -> Tensors:
            if depth == len(self.levels):
                return self._differentiate(over, operands)
            slots = self.levels[depth]
            batches = [self._batch(tensor) for slot in slots for tensor in tensors_in(operands[slot])]
            return over(lambda rows: at(depth + 1, substitute(operands, slots, rows, lambda _: True)))(
                batches
            )

        return at(0, self.sample.operands)

    def _batch(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_inexact(tensor):
            return torch.stack([tensor, tensor * 0.8])
        if tensor.dtype == torch.bool:
            return torch.stack([tensor, ~tensor])
        is_negated = self.negative and tensor.dtype == torch.int64
        return torch.stack(
            [tensor, -1 - tensor if is_negated else tensor.flatten().flip(0).view(tensor.shape)]
        )

    def _differentiate(self, over: Over, operands: Operands) -> Tensors:
        slots = self.differentiated
        if not slots:
            return self._call(operands)

        def function(primals: Tensors) -> Tensors:
            return list(filter(is_inexact, self._call(substitute(operands, slots, primals, is_inexact))))

        def gradient(primals: Tensors) -> Tensors:
            outputs, pull = vjp(function, primals)
            return pull([weights(output) for output in outputs])[0]

        def reverse(primals: Tensors, count: int = 2) -> Tensors:
            outputs, pull = vjp(function, primals)
            return over(lambda rows: pull(rows)[0])(_directions(outputs, count))

        def forward(inner: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
            return lambda primals: over(lambda rows: jvp(inner, (primals,), (rows,))[1])(_directions(primals))

        # A Hessian is that of a scalar, and some rules go wrong only for a batch of one.
        kinds = {
            "grad": gradient,
            "jacrev": reverse,
            "jacfwd": forward(function),
            "hessian": forward(lambda primals: reverse(primals, count=1)),
        }
        primals = [x.contiguous() for slot in slots for x in tensors_in(operands[slot]) if is_inexact(x)]
        return kinds[self.nesting.name.lower().removeprefix("vmap_")](primals)

    def _call(self, operands: Operands) -> Tensors:
        operands = operands | {
            slot: map_tensors(torch.clone, operands[slot]) for slot in self.sample.tensor_slots()
        }
        args, kwargs = unpack(operands, CALL)
        return tensors_in(self.sample.prepare(operands)(*args, **kwargs))


def _directions(tensors: Tensors, count: int = 2) -> Tensors:
    return [torch.stack([weights(tensor, seed) for seed in range(count)]) for tensor in tensors]


def _loop(function: Callable[[Tensors], Any]) -> Callable[[Tensors], Tensors]:
    def looped(batches: Tensors) -> Tensors:
        rows = [function(list(samples)) for samples in zip(*batches, strict=True)]
        return [torch.stack(each) for each in zip(*rows, strict=True)]

    return looped
