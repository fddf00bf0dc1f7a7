"""Which transforms are running, and which of them batch a tensor."""

from typing import Any

import torch

_functorch: Any = torch._C._functorch
_is_wrapped, _is_batched = _functorch.is_functorch_wrapped_tensor, _functorch.is_batchedtensor
_is_legacy, _level_of = _functorch.is_legacy_batchedtensor, _functorch.maybe_get_level
_unwrapped = _functorch.get_unwrapped
# The `name` of a pybind enum is found by a search.
_KINDS, _RANDOMNESS = (
    {member.value: name.lower() for name, member in enum.__members__.items()}
    for enum in (_functorch.TransformType, _functorch.RandomnessType)
)

LEGACY_LEVEL = 0


def running_transforms() -> dict[int, str]:
    """By level, outermost first: `vmap`, with `:same` or `:different`, `grad`, `jvp` or `functionalize`."""
    running = {}
    for interpreter in _functorch.get_interpreter_stack() or ():
        name = _KINDS[interpreter.key().value]
        if name == "vmap":
            randomness = _RANDOMNESS[_functorch.CVmapInterpreterPtr(interpreter).randomness().value]
            name += "" if randomness == "error" else f":{randomness}"
        running[interpreter.level()] = name
    return running


def batching_levels(tensor: torch.Tensor) -> tuple[int, ...]:
    """Outermost first. All legacy vmaps count as one, at `LEGACY_LEVEL`."""
    levels: tuple[int, ...] = ()
    while _is_wrapped(tensor):
        if _is_batched(tensor):
            levels = (_level_of(tensor), *levels)
        tensor = _unwrapped(tensor)
    return (LEGACY_LEVEL, *levels) if _is_legacy(tensor) else levels
