"""The second channel: torch's own warning, for the fallbacks that no probe can see."""

import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from typing import Any, Literal, cast

from pytest_vmapguard.monitor import scopes

_OPENING = "There is a performance drop because we have not yet implemented"
_WARNING = re.compile(rf"{_OPENING} the (?P<nested>nested )?batching rule for (?P<op>[\w:.]+)\. ")
_serials = itertools.cycle(range(64))


class _WarningRecorder:
    """Stands in for `warnings.showwarning`. `pytest.warns` puts the original back, so it still sees all."""

    def __init__(self, share: bool) -> None:
        self.next = warnings.showwarning
        self.open = True
        self._share = share and not isinstance(self.next, _WarningRecorder)
        self._shared: set[str] = set()
        self.spared: set[str] = set()

    def __call__(self, message: Warning | str, *details: Any, **named: Any) -> None:
        found = _WARNING.match(str(message)) if self.open else None
        if found:
            _record(found)
            if found["op"] not in self.spared and _would_raise(found.string, *details):
                self.spared.add(found["op"])
            if not self._share or found["op"] in self._shared:
                return
            self._shared.add(found["op"])
        self.next(message, *details, **named)


@contextmanager
def recording_warnings(*, share: bool = False) -> Iterator[set[str]]:
    """Record torch's fallback warning instead of showing or raising it.

    With `share`, a `pytest.warns` or `recwarn` around the block gets it too, once an op. The set that it
    gives fills with the ops whose warning the filters around the block would have raised.
    """
    recorder = _WarningRecorder(share and _someone_listens())
    with filtering("always", _OPENING):
        warnings.showwarning = recorder
        try:
            yield recorder.spared
        finally:
            recorder.open = False
            if warnings.showwarning is recorder:
                warnings.showwarning = recorder.next


@contextmanager
def filtering(action: Literal["always", "ignore"], message: str) -> Iterator[None]:
    """One more filter of UserWarnings. `catch_warnings` would also undo those that the code inside sets."""
    # The serial keeps nested blocks' filters apart: an equal one would be moved, not added.
    warnings.filterwarnings(action, f"{message}(?#{next(_serials)})", UserWarning)
    filters = active_filters()
    own_filter = filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(own_filter)


def is_fallback_warning(message: Warning | str) -> bool:
    return str(message).startswith(_OPENING)


def active_filters() -> list[Any]:
    """With Python 3.14's context-aware warnings these are not `warnings.filters`, and have no public name."""
    if sys.version_info >= (3, 14):
        return cast(list[Any], vars(warnings)["_get_filters"]())
    return cast(list[Any], warnings.filters)


def _would_raise(text: str, category: type[Warning], file: str, line: int, *_: object) -> bool:
    """What `warnings.warn` would do without our filters."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_filename == file)
    module = next((frame.f_globals.get("__name__", "") for frame in frames), "")
    for action, message, kind, modules, at in active_filters():
        is_ours = getattr(message, "pattern", "").startswith(f"{_OPENING}(?#")
        fits = _fits(message, text) and issubclass(category, kind) and _fits(modules, module)
        if fits and at in (0, line) and not is_ours:
            return bool(action == "error")
    return False


def _fits(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    return pattern is None or bool(pattern == text if isinstance(pattern, str) else pattern.match(text))


def _someone_listens() -> bool:
    return any(
        entry[:3] in (("always", None, Warning), ("default", None, Warning)) for entry in active_filters()[:1]
    )


def _record(warning: re.Match[str]) -> None:
    from pytest_vmapguard.monitor import recording

    legacy = "legacy vmap" in warning.string
    if fallback := recording.from_warning(warning["op"], legacy=legacy, nested=bool(warning["nested"])):
        scopes.deliver(fallback)
