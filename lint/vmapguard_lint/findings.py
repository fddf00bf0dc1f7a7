"""What the linter reports: plain values, with no tree attached."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Span:
    """Rows and columns count characters from 1; the end is exclusive. In a notebook, within `cell`."""

    path: Path
    row: int
    column: int
    end_row: int
    end_column: int
    cell: int = 0


@dataclass(frozen=True, order=True)
class Finding:
    span: Span
    code: str
    message: str
    help: str = ""
    chain: tuple[tuple[Span, str], ...] = ()
