"""The guard's baseline: the fallbacks that a project had when it turned the guard on."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

from pytest_vmapguard.common.baseline import Baseline, Entry
from pytest_vmapguard.common.ownership import shown
from pytest_vmapguard.common.wording import printable
from pytest_vmapguard.monitor import install
from pytest_vmapguard.plugin import devices
from pytest_vmapguard.plugin.extent import Extent
from pytest_vmapguard.plugin.options import PluginSettings
from pytest_vmapguard.records import Fallback

_FIELDS = ("test", "op", "device", "function")
_FIXTURE = "fixture "


def entry_for(fallback: Fallback) -> Entry:
    # Which test sets a shared fixture up depends on the order, and a backward line on --vmapguard-trace.
    test = f"{_FIXTURE}{fallback.fixture}" if fallback.fixture else fallback.test
    function = "(backward)" if fallback.backward else fallback.function
    return (test or "", fallback.op, fallback.device or "", function or "")


class KnownFallbacks:
    def __init__(self, settings: PluginSettings) -> None:
        self._settings = settings
        self._stored = Baseline.load(settings.baseline, "fallbacks", _FIELDS)

    @cached_property
    def _torch(self) -> str:
        return ".".join((install.torch_version() or "").split(".")[:2])

    @cached_property
    def _known(self) -> frozenset[Entry]:
        return self._stored.known(self._torch)

    def accepts(self, fallback: Fallback) -> bool:
        return self._settings.update_baseline or entry_for(fallback) in self._known

    def header(self) -> str | None:
        if not self._stored.by_torch:
            return None
        borrowed = "" if self._torch in self._stored.by_torch else ", from other versions of torch"
        return f"baseline {self._name} ({_entries(len(self._known))}{borrowed})"

    def conclude(self, fallbacks: Iterable[Fallback], extent: Extent) -> Iterator[str]:
        """Update the file if asked to, and say what has changed or is gone."""
        seen = {entry_for(fallback) for fallback in fallbacks if fallback.allowed_by == "baseline"}
        looked_for = partial(_was_looked_for, extent=extent)
        if self._settings.update_baseline:
            update = self._stored.update(
                self._settings.baseline,
                self._torch,
                seen,
                lambda entry: not extent.is_partial and looked_for(entry),
            )
            total = _entries(len(update.saved.known(self._torch)))
            yield (
                f"Wrote {self._name}: {total} for torch {self._torch}, "
                f"{update.added} added, {update.removed} removed."
                + (" The run was partial, so it could only add." if extent.is_partial else "")
            )
        elif self._torch in self._stored.by_torch and (
            gone := self._stored.gone(self._torch, seen, looked_for)
        ):
            yield f"{_entries(len(gone))} of {self._name} gone; --vmapguard-update-baseline tidies up:"
            for test, op, device, function in sorted(gone):
                yield printable(f"  {test}: {op} in {function or '?'}" + (f" on {device}" if device else ""))

    @property
    def _name(self) -> str:
        return printable(shown(str(self._settings.baseline)))


def _was_looked_for(entry: Entry, extent: Extent) -> bool:
    test, _, device, _ = entry
    if device and devices.absence(device):
        return False
    if test.startswith(_FIXTURE):
        return extent.completed_the_suite
    return extent.completed(test) or (not extent.is_partial and extent.no_longer_exists(test))


def _entries(number: int) -> str:
    return f"{number} {'entry' if number == 1 else 'entries'}"
