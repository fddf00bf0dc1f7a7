"""The linter's baseline: findings that a project knows of, and that do not fail a run."""

import os
from collections.abc import Iterable
from pathlib import Path

from pytest_vmapguard.common.baseline import Baseline, Entry
from vmapguard_lint.driver.jobs import Job
from vmapguard_lint.driver.lint_findings import LintFinding
from vmapguard_lint.project import Project, lexing
from vmapguard_lint.rules.vg001_unreadable import UNREADABLE

KIND = "lint findings"
FIELDS = ("file", "function", "code", "source")


class KnownFindings:
    """An entry names the code, not its line, so it lasts until that code is changed."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self._job = job
        self._version = job.settings.torch_version
        self._baseline = Baseline.load(path, KIND, FIELDS)

    def new(self, findings: Iterable[LintFinding], project: Project) -> list[LintFinding]:
        known = self._baseline.known(self._version)
        return [f for f in findings if f.code == UNREADABLE or self._entry(f, project) not in known]

    def gone(self, findings: list[LintFinding], project: Project) -> list[Entry]:
        """The entries that the run looked for and did not find."""
        gone = self._baseline.gone(self._version, self._entries(findings, project), self._was_checked)
        return sorted(gone) if gone and self._saw_everything(findings, project) else []

    def update(self, findings: list[LintFinding], project: Project) -> tuple[int, int]:
        """Save the findings, and return how many entries were added and how many dropped."""
        was_checked = self._was_checked if self._saw_everything(findings, project) else lambda entry: False
        update = self._baseline.update(
            self.path, self._version, self._entries(findings, project), was_checked
        )
        self._baseline = update.saved
        return update.added, update.removed

    def _entries(self, findings: Iterable[LintFinding], project: Project) -> set[Entry]:
        return {self._entry(finding, project) for finding in findings if finding.code != UNREADABLE}

    def _entry(self, finding: LintFinding, project: Project) -> Entry:
        span = finding.span
        file = Path(os.path.relpath(span.path, self._job.settings.root)).as_posix()
        text = project.module(span.path).source.between(span.row, span.column, span.end_row, span.end_column)
        return file, finding.function, finding.code, lexing.on_one_line(text)

    def _saw_everything(self, findings: list[LintFinding], project: Project) -> bool:
        """A file that was left out or not understood may hold the vmap call behind any entry."""
        if self._job.settings.has_extra_excludes or any(finding.code == UNREADABLE for finding in findings):
            return False
        others = (module for module in project.modules if module.path not in self._job.targets)
        return all(module.check_syntax() for module in others)

    def _was_checked(self, entry: Entry) -> bool:
        file, _, code, _ = entry
        path = self._job.settings.root / file
        is_deleted = not os.path.lexists(path) and any(map(path.is_relative_to, self._job.paths))
        return is_deleted or (path in self._job.targets and self._job.settings.is_enabled(code, path))
