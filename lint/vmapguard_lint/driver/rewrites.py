"""Applies fixes to files, first in memory."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_vmapguard.common.files import write_atomically
from pytest_vmapguard.errors import InputError
from vmapguard_lint.driver.lint_findings import LintFinding
from vmapguard_lint.project import Module, Project
from vmapguard_lint.project.source import Source
from vmapguard_lint.project.spans import Edit, Fix


@dataclass
class Rewrite:
    path: Path
    before: Source
    after: Source
    count: int = 0

    def save(self) -> None:
        try:
            is_unchanged = self.path.read_bytes() == self.before.encoded()
        except OSError as error:
            raise InputError(f"cannot fix {self.path}: {error.strerror}") from None
        if not is_unchanged:
            raise InputError(f"cannot fix {self.path}: it changed while it was linted")
        if not os.access(self.path, os.W_OK):
            raise InputError(f"cannot fix {self.path}: it is read-only")
        write_atomically(self.path, self.after.encoded())


class Rewrites:
    def __init__(self, unsafe: bool) -> None:
        self._unsafe = unsafe
        self.files: dict[Path, Rewrite] = {}

    def allows(self, fix: Fix) -> bool:
        return fix.is_safe or self._unsafe

    def contents(self) -> dict[Path, bytes]:
        return {path: rewrite.after.encoded() for path, rewrite in self.files.items()}

    def apply(self, findings: Iterable[LintFinding], project: Project) -> bool:
        """Make the fixes that do not overlap, and say whether there was one."""
        by_path = defaultdict(list)
        for finding in findings:
            if finding.fix and self.allows(finding.fix):
                by_path[finding.span.path].append(finding.fix)
        return sum(self._rewrite(project.module(path), fixes) for path, fixes in by_path.items()) > 0

    def _rewrite(self, module: Module, fixes: list[Fix]) -> bool:
        edits: set[Edit] = set()
        count = 0
        for fix in fixes:
            # Fixes may share an edit, such as the import that both need.
            if not any(_clash(new, old) for new in fix.edits for old in edits):
                edits.update(fix.edits)
                count += 1
        source = module.source
        if not module.has_bytes(source.encoded()):
            return False  # Some encodings have two spellings of one character.
        fixed = Module(module.path, module.name, data=source.edited(edits).encode(source.encoding))
        if fixed.digest == module.digest or not fixed.check_syntax():
            return False
        rewrite = self.files.setdefault(module.path, Rewrite(module.path, source, fixed.source))
        rewrite.after = fixed.source
        rewrite.count += count
        return True


def _clash(one: Edit, other: Edit) -> bool:
    first, second = sorted((one, other))
    return one != other and (second.row, second.column) <= (first.end_row, first.end_column)
