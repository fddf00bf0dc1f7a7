"""Guarding each test: record during a phase, and fail at its end."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from typing import Any

import pytest

from pytest_vmapguard.errors import BlindGuardError, InputError
from pytest_vmapguard.guarding import FallbackError, Guard
from pytest_vmapguard.monitor import install, scopes
from pytest_vmapguard.monitor.allowances import Allowance
from pytest_vmapguard.monitor.torch_warning import recording_warnings
from pytest_vmapguard.plugin import markers, reports
from pytest_vmapguard.plugin.from_workers import PhaseFacts
from pytest_vmapguard.plugin.known_fallbacks import KnownFallbacks
from pytest_vmapguard.plugin.options import PluginSettings
from pytest_vmapguard.records import Fallback, Trace

_ReadAllowances = Callable[[pytest.Item], tuple[Allowance, ...]]
_NEXT_PHASE = {"setup": "call", "call": "teardown", "teardown": "teardown"}


class _PhaseFailed(FallbackError, pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """pytest shows no traceback for this kind, and the hooks' frames would say nothing."""

    def __init__(self, message: str, fallbacks: list[Fallback]) -> None:
        pytest.fail.Exception.__init__(self, message, pytrace=False)
        self.fallbacks = fallbacks


class _GuardedTest(scopes.Recorder):
    inherits = False

    def __init__(self, item: pytest.Item, baseline: KnownFallbacks, read_allowances: _ReadAllowances) -> None:
        super().__init__(read_allowances(item))
        self._item = item
        self._read_allowances = read_allowances
        self._markers_read = len(item.own_markers)
        self.test = reports.stable_id(item)
        self.phase = "setup"
        self.fixture: str | None = None
        self.replaces_decorators = markers.opts_in(item)
        self.opted_in = _opts_in(item)
        self.undo = ExitStack()
        self.entries_before = 0
        self.spared: set[str] = set()
        self._baseline = baseline

    def label(self, fallback: Fallback) -> Fallback:
        return replace(fallback, test=self.test, phase=self.phase, fixture=self.fixture)

    def allowed_by(self, fallback: Fallback) -> str | None:
        if self._markers_read != len(self._item.own_markers):  # A fixture or the test has added one.
            self._markers_read = len(self._item.own_markers)
            with suppress(InputError):
                self.allowances = self._read_allowances(self._item)
        return super().allowed_by(fallback) or (
            "baseline" if self._baseline.accepts(self.label(fallback)) else None
        )


class Runner:
    def __init__(self, settings: PluginSettings, marks: markers.Markers, baseline: KnownFallbacks) -> None:
        self._settings = settings
        self._markers = marks
        self._baseline = baseline
        self._test: _GuardedTest | None = None
        self._phase = "setup"

    @pytest.fixture
    def vmap_guard(self, request: pytest.FixtureRequest) -> Guard:
        """Fail this test if vmap falls back. Offers .fallbacks, .allow(*ops) and .trace()."""
        test = self._test or self._begin(request.node)
        test.opted_in = True  # It may come through `getfixturevalue`.
        return Guard(test)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield from self._run_phase(item, "setup")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield from self._run_phase(item, "call")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield from self._run_phase(item, "teardown")
        finally:
            self._end()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        test = self._test
        if test is None or fixturedef.scope == "function":
            return (yield)
        outer, test.fixture = test.fixture, fixturedef.argname
        try:
            return (yield)
        finally:
            test.fixture = outer
            # Finalizers run last to first, so this one comes before the fixture's teardown.
            fixturedef.addfinalizer(lambda: self._name_fixture(fixturedef.argname))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._test is not None and self._test.fixture == fixturedef.argname:
            self._name_fixture(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._test is not None and call.excinfo is not None:
            reports.explain_error(report, call.excinfo.value)
        # A subtest's report comes before its phase has ended, and finds nothing here.
        if ended := item.stash.get(reports.ENDED_PHASE, None):
            del item.stash[reports.ENDED_PHASE]
            reports.complete(report, call, ended)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._end()  # After Ctrl-C, the test's teardown has not run.

    def _run_phase(self, item: pytest.Item, phase: str) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._phase = phase
        if phase == "setup" and (self._settings.guards_all or _opts_in(item)):
            self._begin(item)
        try:
            yield
        finally:
            # With the phase's own error, the fallbacks become a section of its report.
            failure = self._end_phase(item, phase)
        if failure is not None:
            reports.fail(failure)

    def _begin(self, item: pytest.Item) -> _GuardedTest:
        try:
            install.install_probes()
            test = _GuardedTest(item, self._baseline, self._allowances)
        except (BlindGuardError, InputError) as error:
            raise pytest.fail.Exception(f"vmapguard: {error}", pytrace=False) from None
        from pytest_vmapguard.monitor import trace, watch

        test.phase = self._phase
        test.entries_before = watch.vmap_entries()
        if self._settings.trace:
            test.trace = test.last_trace = Trace()
            test.undo.enter_context(trace.tracing())
        test.spared = test.undo.enter_context(recording_warnings())
        test.undo.enter_context(scopes.opened(test))
        self._test = test
        return test

    def _allowances(self, item: pytest.Item) -> tuple[Allowance, ...]:
        return (*self._markers.allowances(item), *self._settings.allowances)

    def _name_fixture(self, name: str | None) -> None:
        if self._test is not None:
            self._test.fixture = name

    def _end_phase(self, item: pytest.Item, phase: str) -> _PhaseFailed | None:
        if (test := self._test) is None:
            return None
        from pytest_vmapguard.monitor import watch

        test.phase = _NEXT_PHASE[phase]
        seen = [fallback for fallback in test.seen.records() if self._settings.counts(fallback)]
        failing = [
            found for found in test.take_failing() if self._settings.fails(found, opted_in=test.opted_in)
        ]
        failure = None
        if failing:
            failure = _PhaseFailed(reports.failure_text(failing, test, self._baseline.hint()), failing)
        unfailed = [each for each in seen if each.phase == phase and not each.allowed and not failing]
        if phase == "teardown":
            item.user_properties.extend(reports.properties(seen))
        facts: PhaseFacts = {
            "test": test.test,
            "fallbacks": [fallback.to_plain() for fallback in seen if fallback.phase == phase],
            "entered_vmap": bool(seen) or watch.vmap_entries() > test.entries_before,
            "used": [astuple(allowance) for allowance in test.used],
            "failing": [(found.op, found.file, found.line) for found in failing],
            "spared": any(each.op in test.spared for each in unfailed),
            "problem": self._save_trace(test) if phase == "teardown" else None,
            "ran_through": False,  # Until the phase's report says otherwise.
        }
        item.stash[reports.ENDED_PHASE] = reports.EndedPhase(facts, failure)
        return failure

    def _save_trace(self, test: _GuardedTest) -> str | None:
        if self._settings.trace_dir is not None and test.trace is not None and test.trace.kernels:
            from pytest_vmapguard.report import trace_file

            try:
                trace_file.save(test.trace, test.test, self._settings.trace_dir)
            except InputError as error:
                return str(error)
        return None

    def _end(self) -> None:
        if self._test is not None:
            self._test.undo.close()
            self._test = None


def _opts_in(item: pytest.Item) -> bool:
    return "vmap_guard" in getattr(item, "fixturenames", ()) or markers.opts_in(item)
