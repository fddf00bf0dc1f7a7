"""The levels of vmap: entering one, and looking under a tensor's wrappers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import vmap as torch_vmap

from pytest_vmapguard.dispatch import batch_rules, ops, thread_kernels
from pytest_vmapguard.dispatch.pytree import TreeSpec, tree_flatten

_TORCH: Any = torch
_C: Any = torch._C
_VMAP: Any = torch_vmap
_NO_ARGUMENTS = tree_flatten(())[1]
_NOT_PLAIN = thread_kernels.KEYS.add(_C.DispatchKey.FuncTorchDynamicLayerFrontMode).add(
    _C.DispatchKey.FuncTorchDynamicLayerBackMode
)
_level_of, _unwrapped = _functorch.maybe_get_level, _functorch.get_unwrapped
_is_batched = _functorch.is_batchedtensor

name_of: Callable[[Callable[..., Any]], str] = _VMAP._get_name
broadcast_to: Callable[[Any, TreeSpec], list[Any] | None] = _VMAP._broadcast_to_and_flatten


class FlatInputs(NamedTuple):
    size: int
    dims: list[int | None]
    leaves: list[Any]
    spec: TreeSpec


def flat_inputs(func: Callable[..., Any], in_dims: Any, args: tuple[Any, ...]) -> FlatInputs:
    """The arguments as vmap sees them, or vmap's error for `in_dims` that do not fit."""
    if in_dims == 0 and args and all(type(each) is Tensor and each.dim() for each in args):
        size = args[0].shape[0]
        if all(each.shape[0] == size for each in args):
            return FlatInputs(size, [0] * len(args), list(args), _flat_spec(len(args)))
    return FlatInputs(*_VMAP._process_batched_inputs(in_dims, args, func))


@cache
def _flat_spec(count: int) -> TreeSpec:
    return tree_flatten((0,) * count)[1]


def check_options(func: Callable[..., Any], out_dims: Any, randomness: str, chunk_size: int | None) -> None:
    torch.vmap(func, randomness=randomness, chunk_size=chunk_size)
    _VMAP._check_out_dims_is_int_or_int_pytree(out_dims, func)


class _Done(Exception):
    pass


def at_new_level(body: Callable[[int], None], size: int, randomness: str) -> None:
    """Call `body` with the level of a new vmap. The guard knows a vmap by the frame that this leaves."""

    def mapped() -> NoReturn:
        body(batch_rules.current_level())
        raise _Done  # Faster than the pytree of an empty result.

    ops.load_python_rules()
    with suppress(_Done):
        _VMAP._flat_vmap(mapped, size, [], [], _NO_ARGUMENTS, 0, randomness)


def take_out(tensor: Tensor, level: int, size: int) -> Tensor:
    """The samples of a level along dim 0. A tensor that is not batched there is repeated, as a view."""
    return _functorch._remove_batch_dim(tensor, level, size, 0)


def innermost_level() -> int:
    """That of the innermost transform of any kind, or 0."""
    return _functorch.maybe_current_level() or 0


def is_batched_at(tensor: Tensor, level: int) -> bool:
    while (found := _level_of(tensor)) > level:
        tensor = _unwrapped(tensor)
    return found == level and _is_batched(tensor)


def _batch_dims(tensor: Tensor) -> tuple[Tensor, dict[int, int]]:
    dims = {}
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _is_batched(tensor):
            dims[_level_of(tensor)] = _functorch.maybe_get_bdim(tensor)
        elif _functorch.is_functionaltensor(tensor):
            _TORCH._sync(tensor)
        tensor = _unwrapped(tensor)
    return tensor, dims


def levels_of(tensor: Tensor) -> list[int]:
    """The vmaps that map over the tensor, from the outermost."""
    return sorted(_batch_dims(tensor)[1])


class on_plain_tensors:
    """A block whose ops no transform, function mode or thread kernel sees. Each branch enters one."""

    def __enter__(self) -> None:
        self._guards = _C._ExcludeDispatchKeyGuard(_NOT_PLAIN), _C.DisableTorchFunction()
        self._guards[0].__enter__()
        self._guards[1].__enter__()

    def __exit__(self, *error: object) -> None:
        self._guards[1].__exit__(*error)
        self._guards[0].__exit__(*error)


def all_samples(tensor: Tensor) -> Tensor:
    """The values, with a leading dim for each of `levels_of`. Call it `on_plain_tensors`."""
    plain, dims = _batch_dims(tensor)
    plain = plain.detach() if plain.requires_grad else plain
    for position, level in enumerate(sorted(dims)):
        if dims[level]:
            plain = plain.movedim(position + dims[level], position)
    return plain


def batched_copy(tensor: Tensor, sizes: dict[int, int]) -> Tensor:
    """A copy of the tensor for each sample of these levels, which take their order from `batch_sizes`."""
    with on_plain_tensors():
        anchor = torch.empty((*sizes.values(), 0), device=tensor.device)
        for level in sizes:
            anchor = batch_rules.wrap(anchor, 0, level)
    return anchor.new_empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def storage_of(tensor: Tensor) -> int:
    """The same number for all the tensors that share memory, while they live."""
    plain = batch_rules.innermost(tensor)
    return int(_C._storage_address(plain)) if _C._has_storage(plain) else id(plain)


def version_of(tensor: Tensor) -> int:
    """Grows with each write. A tensor of inference mode does not count them."""
    plain = batch_rules.innermost(tensor)
    return 0 if plain.is_inference() else plain._version


def written_by(op: object, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op of `torch.ops` writes to, by its schema."""
    if isinstance(op, ops.OpOverloadPacket):
        return [value for each in batch_rules.overloads_of(op) for value in written_by(each, args, kwargs)]
    assert isinstance(op, ops.OpOverload)
    return [
        args[index] if index < len(args) and not each.kwarg_only else kwargs.get(each.name)
        for index, each in enumerate(op._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]
