"""`--vmapguard-record`: merges the functions that the tests run under vmap into the project's record."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypedDict

import pytest

from pytest_vmapguard.common.record_file import EnteredFunction, RecordTarget
from pytest_vmapguard.errors import InputError
from pytest_vmapguard.monitor import install

if TYPE_CHECKING:
    from pytest_vmapguard.monitor.entered_functions import EntryRecorder

_KEY = "vmapguard_record"


class RecordFacts(TypedDict):
    """What a worker tells the main process."""

    entries: list[tuple[str, str, tuple[str, ...], tuple[tuple[str, tuple[int, ...]], ...]]]
    missed: int


class RecordPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        try:
            self._target = RecordTarget.of_project(config.rootpath)
        except InputError as error:
            raise pytest.UsageError(f"vmapguard: {error}") from None
        self._recorder: EntryRecorder | None = None
        self._facts: list[RecordFacts] = []
        self._lines: list[str] = []
        self._undo = ExitStack()
        config.add_cleanup(self._undo.close)
        self._undo.enter_context(install.when_torch_is_imported(self._start))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", None)
        if output is None:
            self._lines.append(f"worker {node.gateway.id} died, so what it ran is not in the record")
        elif _KEY in output:
            self._facts += output.pop(_KEY)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._recorder:
            rows = [(e.file, e.function, e.transforms, e.batched) for e in self._recorder.entries()]
            self._facts.append(RecordFacts(entries=rows, missed=self._recorder.missed))
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = self._facts
        elif not self._config.option.collectonly:
            entries = {EnteredFunction(*row) for facts in self._facts for row in facts["entries"]}
            try:
                self._lines.append(self._target.add(entries, sum(facts["missed"] for facts in self._facts)))
            except InputError as error:
                self._lines.append(str(error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._lines:
            terminalreporter.line(f"vmapguard: {line}")

    def _start(self) -> None:
        from pytest_vmapguard.monitor.entered_functions import EntryRecorder

        self._recorder = EntryRecorder(self._target.root)
        self._undo.enter_context(self._recorder.watching())
