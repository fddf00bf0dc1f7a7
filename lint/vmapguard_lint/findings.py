"""What the linter reports: plain values, with no tree attached."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

UNREADABLE = "VG001"
UNUSED_SUPPRESSION = "VG002"


@dataclass(frozen=True, order=True)
class Span:
    """Rows and columns count characters from 1, through all cells of a notebook. The end is exclusive."""

    path: Path
    row: int
    column: int
    end_row: int
    end_column: int


@dataclass(frozen=True, order=True)
class Note:
    span: Span
    text: str


@dataclass(frozen=True, order=True)
class Edit:
    """Text for a range that is counted as in `Span`."""

    row: int
    column: int
    end_row: int
    end_column: int
    text: str


@dataclass(frozen=True)
class Fix:
    """Edits to the finding's file, which are applied together or not at all."""

    title: str
    edits: tuple[Edit, ...]
    is_safe: bool = False


@dataclass(frozen=True)
class Finding:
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
class Site:
    """A call of vmap or of another transform, and whether the linter could follow it."""

    span: Span
    entry: str
    analysed: bool
    reason: str


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...] = ()
    sites: tuple[Site, ...] = ()


def unreadable(path: Path, reason: str, row: int = 1, column: int = 1) -> Finding:
    advice = "The file was not linted. Mend it, or add it to `extend-exclude`."
    return Finding(Span(path, row, column, row, column), UNREADABLE, reason, advice)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda f: (f.span, f.code, f.message, len(f.chain), f.chain))
