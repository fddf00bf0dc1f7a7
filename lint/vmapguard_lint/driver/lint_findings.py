"""What the linter reports: plain values, with no tree attached."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vmapguard_lint.project.spans import Span
from vmapguard_lint.rule import Fix

UNREADABLE = "VG001"
UNUSED_SUPPRESSION = "VG002"


@dataclass(frozen=True, order=True)
class Note:
    span: Span
    text: str


@dataclass(frozen=True)
class LintFinding:
    span: Span
    code: str
    message: str
    help: str = ""
    function: str = "<module>"
    chain: tuple[Note, ...] = ()
    """From the transform's call to the function that holds `span`."""
    origin: Note | None = None
    """Where the faulty value came from."""
    fix: Fix | None = None
    definitions: tuple[Note, ...] = ()
    """Of the op or class that is to blame, where that is what must change."""

    @property
    def notes(self) -> tuple[Note, ...]:
        return (*self.chain, *([self.origin] if self.origin else []), *self.definitions)


@dataclass(frozen=True, order=True)
class Coverage:
    """A call of vmap or of another transform, and whether the linter could follow it."""

    span: Span
    entry: str
    analysed: bool
    reason: str


@dataclass(frozen=True)
class LintOutcome:
    findings: tuple[LintFinding, ...] = ()
    sites: tuple[Coverage, ...] = ()


def unreadable(path: Path, reason: str, row: int = 1, column: int = 1) -> LintFinding:
    advice = "The file was not linted. Mend it, or add it to `extend-exclude`."
    return LintFinding(Span(path, row, column, row, column), UNREADABLE, reason, advice)


def in_order(findings: Iterable[LintFinding]) -> list[LintFinding]:
    return sorted(findings, key=lambda f: (f.span, f.code, f.message, len(f.chain), f.chain))
