"""Keeping torch's fallback warning off stderr, without losing what the user has set."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch._C import _functorch

from pytest_vmapguard.dispatch.patching import never_compiled, patch

Result = TypeVar("Result")

_SETTER = "_set_vmap_fallback_warning_enabled"
_set_enabled = getattr(_functorch, _SETTER)
_enabled = True


def follow_setting(undo: ExitStack, enabled: bool) -> None:
    """torch has no getter, so start from what the caller has observed and note each change."""

    @never_compiled
    def set_enabled(enabled: bool) -> None:
        global _enabled
        _set_enabled(enabled)
        _enabled = enabled

    set_enabled(enabled)
    patch(undo, _functorch, _SETTER, set_enabled)


def with_python_warnings(function: Callable[[], Result]) -> Result:
    """Call `function` so that what `torch.ops` would write to the C++ stderr becomes a Python warning."""
    results: list[Result] = []

    def call(element: float) -> float:
        results.append(function())
        return element

    # torch does that for as long as any tensor method runs.
    torch.zeros((), device="cpu").apply_(call)
    return results[0]


@contextmanager
def muted() -> Iterator[None]:
    _set_enabled(False)
    try:
        yield
    finally:
        _set_enabled(_enabled)
