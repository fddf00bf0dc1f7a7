"""The batched tensors of the legacy vmap, and running a function on plain ones under `torch.vmap`'s rules."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from pytest_vmapguard.dispatch.pytree import tree_map

_C: Any = _functorch
_torch: Any = torch

is_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor
vmap: Callable[..., Callable[..., Any]] = torch._vmap_internals._vmap


def unwrap(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor, and the level of each of its first dims, from the outermost vmap in."""
    levels: list[int] = []
    level = 0
    while is_batched(tensor):
        level += 1
        # Nothing tells a tensor's levels. But one that it lacks comes out with the size that is asked for.
        exposed = _torch._remove_batch_dim(tensor, level, 0, len(levels))
        if exposed.shape[len(levels)] or not _torch._remove_batch_dim(tensor, level, 1, 0).shape[0]:
            tensor = exposed
            levels.append(level)
    return tensor, levels


def wrap(tensor: Tensor, levels: Iterable[int]) -> Tensor:
    for level in levels:
        tensor = _torch._add_batch_dim(tensor, 0, level)
    return tensor


def under_vmap(function: Callable[..., Any], args: Sequence[Any], batched: Sequence[int]) -> Any:
    """`torch.vmap` over dim 0 of the arguments at these positions. Outputs may be None. No hook sees it."""
    size, samples = args[batched[0]].shape[0], list(args)
    level = _C._vmap_increment_nesting(size, "error")
    try:
        for at in batched:
            samples[at] = _C._add_batch_dim(args[at], 0, level)
        result = function(*samples)
        if isinstance(result, Tensor):
            return _C._remove_batch_dim(result, level, size, 0)
        return tree_map(
            lambda each: each if each is None else _C._remove_batch_dim(each, level, size, 0), result
        )
    finally:
        _C._vmap_decrement_nesting()
