"""The scope that collects mismatches, and decides which calls are compared. It needs no torch."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pytest_vmapguard.monitor import install, scopes
from pytest_vmapguard.monitor.allowances import Allowance
from pytest_vmapguard.records import Coverage, Mismatch

_MOST_KINDS = 50_000
_GAP = 4


class Schedule:
    """Of the calls of one kind, the 1st, 2nd, 8th, 32nd and so on are compared. So a long loop costs little."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}
        self._suspects: set[Hashable] = set()

    def turn(self, kind: Hashable) -> int | None:
        """How many calls of the kind there have been with this one, if it is to be compared."""
        if len(self._counts) > _MOST_KINDS:
            self._counts.clear()
        count = self._counts[kind] = self._counts.get(kind, 0) + 1
        gap = 2
        while gap < count:
            gap *= _GAP
        return count if count in (1, gap) or kind in self._suspects else None

    def suspect(self, kind: Hashable) -> None:
        """Compare all further calls of the kind: they may come from another line or test."""
        self._suspects.add(kind)


class Verifier(scopes.Scope):
    def __init__(self, accepted: Iterable[Allowance] = (), shared: Schedule | None = None) -> None:
        """With `shared`, torch's own rules for plain numbers go by that schedule, which outlasts the scope."""
        super().__init__()
        self.accepted = tuple(accepted)
        self._shared = shared
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.schedule = Schedule()
        self.shared_schedule = self._shared or self.schedule
        self.coverage = Coverage()
        self._found: dict[Hashable, Mismatch] = {}

    def mismatches(self) -> list[Mismatch]:
        with self._lock:
            found = list(self._found.values())
        sources = [next((rule.source for rule in self.accepted if rule.covers(each)), None) for each in found]
        return [
            replace(each, allowed=bool(by), allowed_by=by) for each, by in zip(found, sources, strict=True)
        ]

    def add(self, mismatch: Mismatch, reproducer: Callable[[], str]) -> None:
        key = mismatch.op, mismatch.file, mismatch.line
        if key not in self._found:
            mismatch = replace(mismatch, reproducer=reproducer())
            with self._lock:
                self._found[key] = mismatch


def current() -> Verifier | None:
    """The innermost one that the calling thread is in."""
    for scope in scopes.visible():
        if isinstance(scope, Verifier):
            return scope
    return None


@contextmanager
def rules_hooked() -> Iterator[None]:
    """Keep the checks in front of the rules. They are idle while no verifier is open."""
    install.install_probes()
    from pytest_vmapguard.monitor.verification import rule_hooks

    with rule_hooks.installed():
        yield


@contextmanager
def verifying(verifier: Verifier) -> Iterator[None]:
    with rules_hooked(), scopes.opened(verifier):
        yield
