"""Switching torch's fallback warning off for one call, and back to what the user had set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch._C import _functorch

from pytest_vmapguard.dispatch.patching import never_compiled, patch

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


@contextmanager
def muted() -> Iterator[None]:
    _set_enabled(False)
    try:
        yield
    finally:
        _set_enabled(_enabled)
