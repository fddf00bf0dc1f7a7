"""Names, places and source lines as text that a terminal shows and does not obey."""

import unicodedata
from pathlib import Path

from vmapguard_lint.driver.running import LintResults
from vmapguard_lint.project.spans import Span


def width(text: str) -> int:
    """In a terminal's columns."""
    visible = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in visible)


def relative(path: Path) -> Path:
    """From the current folder, if it lies below it."""
    here = Path.cwd().resolve()
    return path.relative_to(here) if path.is_relative_to(here) else path


def place(span: Span, results: LintResults) -> str:
    cell, row = results.source(span.path).cell_and_row(span.row)
    return f"{relative(span.path)}:{f'cell {cell}:' if cell else ''}{row}:{span.column}"
