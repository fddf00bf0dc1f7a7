"""`@vmappable`: a promise, for the linter to check, that code works under `torch.vmap`."""

from collections.abc import Callable
from typing import TypeVar, overload

Target = TypeVar("Target")


@overload
def vmappable(*, in_dims: object = 0) -> Callable[[Target], Target]: ...
@overload
def vmappable(target: Target, /, *, in_dims: object = 0) -> Target: ...
def vmappable(target: object = None, /, *, in_dims: object = 0) -> object:
    """Have `vmapguard lint` check a function, a method or a module class as if vmap were called on it.

    `in_dims` is as for `torch.vmap`, without `self`. The target is returned unchanged.
    """
    if isinstance(target, int | tuple | list):
        raise TypeError(f"vmappable takes in_dims by keyword: write @vmappable(in_dims={target!r})")
    return vmappable if target is None else target
