"""The run as a whole: its start, the records of all processes, and what is written at its end."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from pytest_vmapguard import arming
from pytest_vmapguard.allowances import Allowance
from pytest_vmapguard.errors import BlindGuardError, InputError
from pytest_vmapguard.plugin import unused
from pytest_vmapguard.plugin.baseline import KnownFallbacks
from pytest_vmapguard.plugin.collection import Collection
from pytest_vmapguard.plugin.extent import Extent
from pytest_vmapguard.plugin.options import Settings
from pytest_vmapguard.records import Fallback
from pytest_vmapguard.report import summary, text
from pytest_vmapguard.report.json_report import Report

_HOTSPOTS_WITHOUT_V = 20


class Session:
    def __init__(self, config: pytest.Config, settings: Settings, collection: Collection) -> None:
        self._config = config
        self._settings = settings
        self._collection = collection
        self._is_worker = hasattr(config, "workerinput")
        self.baseline = KnownFallbacks(settings)
        self._repairs = ExitStack()
        config.add_cleanup(self._repairs.close)
        self._extent = Extent(config)
        self._fallbacks: list[Fallback] = []
        self._collections: list[dict[str, Any]] = []
        self._in_vmap: set[str] = set()
        self._opted_in: set[str | None] = set()
        self._used: set[Allowance] = set()
        self._notes: list[str] = []
        self._errors: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        try:
            _check_writable(self._settings)
            if self._settings.guards_all or self._settings.repair:
                arming.arm()
        except (BlindGuardError, InputError) as error:
            raise pytest.UsageError(f"vmapguard: {error}") from None
        if self._settings.repair:
            from pytest_vmapguard.batching import repaired

            self._repairs.enter_context(repaired())

    def pytest_report_header(self) -> list[str]:
        settings = self._settings
        if not settings.guards_all:
            return []
        facts = [
            f"mode {settings.mode}",
            settings.legacy_mode and f"legacy vmap {settings.legacy_mode}",
            f"self-check passed on torch {arming.torch_version()}",
            settings.repair and "repairs on",
            self.baseline.header(),
        ]
        return [f"vmapguard: {line}" for line in (", ".join(str(f) for f in facts if f), *_blind_spots())]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._extent.interrupted |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = getattr(report, "vmapguard", None)
        if self._is_worker:
            return
        if facts is None:
            if report.failed or report.skipped:  # A subtest, whose failure its test goes on after.
                self._extent.cut_short(report.nodeid)
            return
        self._extent.note(facts["test"], report.when, facts["ran_through"])
        self._used.update(Allowance(*fields) for fields in facts["used"])
        if facts["entered_vmap"]:
            self._in_vmap.add(facts["test"])
        if facts["opted_in"]:
            self._opted_in.add(facts["test"])
        if facts["problem"]:
            self._errors.append(facts["problem"])
        self._add(facts["fallbacks"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._extent.interrupted |= error is not None
        if collection := getattr(node, "workeroutput", {}).get("vmapguard"):
            self._collections.append(collection)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._repairs.close()
        self._collection.stop_watching()
        if self._is_worker:
            self._config.workeroutput["vmapguard"] = self._collection.to_plain()  # type: ignore[attr-defined]
            return
        # Each xdist worker imports and collects all that a serial run does, so one speaks for all.
        collection = (self._collections or [self._collection.to_plain()])[0]
        self._errors += collection["bad_markers"][:1]
        stopped = session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._extent.interrupted |= bool(stopped or session.shouldfail or session.shouldstop)
        if not self._errors and self._is_active():
            self._conclude(session, collection)
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._is_worker or not (self._is_active() or self._errors):
            return
        found = [fallback for fallback in self._fallbacks if not fallback.allowed]
        terminalreporter.section("vmapguard", yellow=bool(found or self._errors))
        for line in (*(self._summary(found) if self._is_active() else ()), *self._notes):
            terminalreporter.line(line)
        for error in dict.fromkeys(self._errors):
            terminalreporter.line(f"ERROR: vmapguard: {error}", red=True)
        for line in self._annotations(found):
            terminalreporter.line(line)

    def _is_active(self) -> bool:
        return self._settings.guards_all or bool(self._extent.started) or self._settings.report is not None

    def _add(self, plain_fallbacks: list[dict[str, Any]]) -> None:
        for fallback in filter(self._settings.counts, map(Fallback.from_plain, plain_fallbacks)):
            self._fallbacks.append(fallback)
            self._config.hook.pytest_vmapguard_fallback(fallback=fallback, config=self._config)

    def _conclude(self, session: pytest.Session, collection: dict[str, Any]) -> None:
        self._add(collection["fallbacks"])
        self._extent.collected.update(collection["tests"])
        self._used.update(Allowance(*fields) for fields in collection["used"])
        tests_of = {Allowance(*fields): tests for fields, tests in collection["declared"]}
        if needless := unused.find(tests_of, self._settings.allowances, self._used, self._extent):
            verdict = ", which fail the run under --vmapguard-strict" if self._settings.strict else ""
            self._notes += [
                f"Unused allowances{verdict}:",
                *unused.lines(needless, (f.op for f in self._fallbacks)),
            ]
            if self._settings.strict and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        try:
            if self._settings.report:
                counts = len(self._extent.started), len(self._in_vmap)
                Report(self._fallbacks, arming.torch_version(), *counts).save(self._settings.report)
            if self._extent.started:
                self._notes += self.baseline.conclude(self._fallbacks, self._extent)
        except InputError as error:
            self._errors.append(str(error))

    def _summary(self, found: list[Fallback]) -> Iterator[str]:
        allowed = [fallback for fallback in self._fallbacks if fallback.allowed]
        hotspots, allowed_hotspots = summary.rank(found), summary.rank(allowed)
        verdict = f"Fallbacks at {text.count(len(hotspots), 'place')}, by the time spent in them:"
        yield (
            f"{len(self._in_vmap)} of {text.count(len(self._extent.started), 'guarded test')} entered vmap. "
            + (verdict if found else "No fallback that is not allowed." if allowed else "No fallback.")
        )
        verbose = self._config.get_verbosity() > 0 or self._settings.measure
        shown = hotspots if verbose else hotspots[:_HOTSPOTS_WITHOUT_V]
        yield from summary.lines(shown, measure=self._settings.measure)
        if len(shown) < len(hotspots):
            yield f"... and {len(hotspots) - len(shown)} more, which -v lists."
        if allowed:
            spent = summary.duration(sum(fallback.seconds for fallback in allowed))
            yield f"Allowed fallbacks at {text.count(len(allowed_hotspots), 'place')} took {spent}" + (
                ":" if verbose else "; -v lists them."
            )
            yield from summary.lines(allowed_hotspots if verbose else [], measure=self._settings.measure)
        yield from (f"Note: {line}." for line in _blind_spots())

    def _annotations(self, found: list[Fallback]) -> Iterator[str]:
        wanted = self._settings.annotations
        if wanted == "always" or (wanted == "auto" and os.environ.get("GITHUB_ACTIONS") == "true"):
            for hotspot in summary.rank(found):
                failed = any(
                    fallback.test and self._settings.fails(fallback, opted_in=fallback.test in self._opted_in)
                    for fallback in hotspot.fallbacks
                )
                yield summary.annotation(hotspot, "error" if failed else "warning")


def _blind_spots() -> list[str]:
    if arming.torch_version() is None:
        return []
    from pytest_vmapguard.dispatch import watch

    return list(filter(None, [watch.blind_spots()]))


def _check_writable(settings: Settings) -> None:
    """Before the tests, and not after them."""
    if settings.report is not None:
        if settings.report.is_dir():
            raise InputError(f"--vmapguard-report: {settings.report} is a folder, not a file")
        _make_folder(settings.report.parent, "--vmapguard-report")
    if settings.trace_dir is not None:
        _make_folder(settings.trace_dir, "--vmapguard-trace-dir")


def _make_folder(folder: Path, option: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{option}: cannot make the folder {folder}: {error.strerror}") from None
