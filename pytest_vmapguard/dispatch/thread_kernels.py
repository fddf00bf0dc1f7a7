"""Kernels that only the threads which ask for them can reach, at no cost to any other call.

They sit at a dispatch key that no tensor has, and that a thread switches on for itself and for the backward
passes that it starts. The transforms hide every key below their own, so it has to be this one, above them.
A kernel there sees a call first as the user made it, and then again as each transform handles it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch.library import Library

from pytest_vmapguard.dispatch import arguments, ops
from pytest_vmapguard.dispatch.patching import hidden_from_compile

Keys = torch.DispatchKeySet
GoOn = Callable[[], Any]
ThreadKernel = Callable[[Keys, GoOn, tuple[Any, ...], dict[str, Any]], Any]

_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_NAME)
KEYS = Keys(_KEY)
# The Python dispatcher has had its turn, and would hand the call back.
_LATER = torch._C._dispatch_keyset_full_after(_KEY).remove(DispatchKey.PythonDispatcher)
_TRANSFORMS, _BATCHED = DispatchKey.FuncTorchDynamicLayerFrontMode, DispatchKey.FuncTorchBatched
_VMAP_MODE = torch._C._dispatch_key_parse("FuncTorchVmapMode")


@cache
def _libraries() -> tuple[Library, Library]:
    everything = Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _NAME)
    # Higher-order ops, such as the one behind autograd.Function, are dispatched in Python.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_KEY)
    return everything, Library("aten", "IMPL")


def register(op: ops.OpOverload, kernel: ThreadKernel) -> None:
    """For the rest of the process. The kernel's second argument passes the call on as it is."""

    @hidden_from_compile
    def called(keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
        return kernel(keys, partial(pass_on, op, keys, args, kwargs), args, kwargs)

    _libraries()[1].impl(op, called, _NAME, with_keyset=True)


def pass_on(op: ops.OpOverload, keys: Keys, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op.redispatch(keys & _LATER, *arguments.with_numbers_wrapped(args, tensor_positions(op)), **kwargs)


@cache
def tensor_positions(op: ops.OpOverload) -> list[int]:
    return arguments.tensor_positions(op._schema)


def switched_on() -> AbstractContextManager[None]:
    _libraries()
    return torch._C._IncludeDispatchKeyGuard(_KEY)


def is_at_rule(keys: Keys) -> bool:
    """Whether the op's batching rule is next."""
    return keys.has(_BATCHED) and not keys.has(_TRANSFORMS)


def is_at_vmap(keys: Keys) -> bool:
    """Whether a vmap is handling the call, which is where it decides about random numbers."""
    return keys.has(_VMAP_MODE) and not keys.has(_TRANSFORMS)


def random_ops() -> list[ops.OpOverload]:
    """The ops that draw numbers under vmap themselves, and not by way of others."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("FuncTorchVmapMode")
    found = [ops.find(name) for name in names if not ops.has_kernel(name, "CompositeImplicitAutograd")]
    return [op for op in found if op is not None and torch.Tag.nondeterministic_seeded in op.tags]
