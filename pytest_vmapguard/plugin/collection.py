"""What happens before the tests: fallbacks at import, the list of tests, and their markers."""

from collections import defaultdict
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import astuple, replace
from typing import Any

import pytest

from pytest_vmapguard import arming, scopes
from pytest_vmapguard.allowances import Allowance
from pytest_vmapguard.errors import BlindGuardError, InputError
from pytest_vmapguard.interception import intercepting
from pytest_vmapguard.plugin.markers import Markers, unsupported_reason
from pytest_vmapguard.plugin.options import Settings


class Collection:
    def __init__(self) -> None:
        self.markers = Markers()
        self._recorder: scopes.Recorder | None = None
        self._watching = ExitStack()
        self._tests: list[str] = []
        self._tests_of: dict[Allowance, list[str]] = defaultdict(list)
        self._bad_markers: list[str] = []

    def watch_imports(self, settings: Settings) -> None:
        if settings.guards_all and self._recorder is None:
            self._recorder = scopes.Recorder(settings.allowances)
            self._watching.enter_context(scopes.opened(self._recorder))
            self._watching.enter_context(arming.when_torch_is_imported(_arm_if_possible))

    def stop_watching(self) -> None:
        self._watching.close()

    def intercepting(self) -> AbstractContextManager[None]:
        return nullcontext() if self._recorder is None else intercepting()

    def to_plain(self) -> dict[str, Any]:
        """What the main process needs to know, in a form that xdist can send."""
        recorder = self._recorder or scopes.Recorder()
        return {
            "fallbacks": [
                replace(fallback, phase="collect").to_plain() for fallback in recorder.seen.records()
            ],
            "used": [astuple(allowance) for allowance in recorder.used],
            "tests": self._tests,
            "declared": [(astuple(allowance), tests) for allowance, tests in self._tests_of.items()],
            "bad_markers": self._bad_markers,
        }

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with self._watching, self.intercepting():
            return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._tests.append(item.nodeid)
        try:
            unsupported_reason(item)
            for allowance in self.markers.allowances(item):
                self._tests_of[allowance].append(item.nodeid)
        except InputError as error:
            self._bad_markers.append(str(error))

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if not self._bad_markers:
            return
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(f"vmapguard: {self._bad_markers[0]}")
        # A worker's error would reach the user as a crash. The main process reports it instead.
        items.clear()


def _arm_if_possible() -> None:
    # This runs inside the user's `import torch`. The session's start tries again, and reports the error.
    with suppress(BlindGuardError):
        arming.arm()
