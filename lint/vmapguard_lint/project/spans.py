"""Places in a file."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Span:
    """Rows and columns count characters from 1, through all cells of a notebook. The end is exclusive."""

    path: Path
    row: int
    column: int
    end_row: int
    end_column: int


@dataclass(frozen=True, order=True)
class Edit:
    """Text for a range that is counted as in `Span`."""

    row: int
    column: int
    end_row: int
    end_column: int
    text: str
