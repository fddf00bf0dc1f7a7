"""Finds the rules of torch's that loop without a warning: they run more kernels as the batch grows."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from catalog_generator.listener import listening
from catalog_generator.op_calls import NamedArguments
from catalog_generator.samples import tensors_in
from catalog_generator.trials import map_tensors, subsets
from pytest_vmapguard.catalog.loops import Loop
from pytest_vmapguard.dispatch import batch_rules, ops

SMALL, LARGE = 2, 5

Mix = tuple[tuple[str, ...], str]
"""The names of the batched arguments, and `randomness=`."""


def looping_rules(calls: Mapping[str, list[NamedArguments]]) -> dict[str, Loop | None]:
    """For each overload that ran under vmap, when its rule loops, or None if it never does."""
    with batch_rules.fallback_disabled(), listening():  # It keeps the kernels' warnings off stderr.
        trials = {name: list(_trials(ops.find(name), some)) for name, some in calls.items()}
    return {name: _explain(name, found) for name, found in trials.items() if found}


def _trials(op: Any, calls: list[NamedArguments]) -> Iterator[tuple[Mix, bool]]:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    for call in calls:
        mixes = subsets([name for name, value in call.items() if tensors_in(value)])
        for mix in itertools.product(mixes, ("same", "different") if is_random else ("error",)):
            try:
                growth = _kernels(op, call, mix, LARGE) - _kernels(op, call, mix, SMALL)
            except Exception:
                continue
            yield mix, growth >= LARGE - SMALL


def _explain(name: str, trials: list[tuple[Mix, bool]]) -> Loop | None:
    looping = {mix for mix, loops in trials if loops}
    if not looping:
        return None
    innocent = {argument for (batched, _), loops in trials if not loops for argument in batched}
    deciding = {argument for batched, _ in looping for argument in batched} - innocent
    loop = Loop(tuple(sorted(deciding)), None if deciding else min(setting for _, setting in looping))
    if wrong := {mix for mix, loops in trials if loop.occurs(*mix) != loops}:
        raise RuntimeError(f"{name} loops for {looping}, and {loop} is wrong for {wrong}. Extend `Loop`.")
    return loop


def _kernels(op: Any, call: NamedArguments, mix: Mix, size: int) -> int:
    batched, randomness = mix
    shared = map_tensors(torch.clone, call)
    stacked = map_tensors(lambda tensor: torch.stack([tensor] * size), {name: call[name] for name in batched})

    def mapped(spare: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        supply = iter(tensors)
        op(**shared | map_tensors(lambda _: next(supply), stacked))
        return spare

    with _Counter() as counter:
        torch.vmap(mapped, randomness=randomness)(torch.ones(size), *tensors_in(stacked))
    return counter.kernels


class _Counter(TorchDispatchMode):
    """It sees what a rule calls, and not what those kernels do inside."""

    kernels = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.kernels += 1
        return op(*args, **(kwargs or {}))
