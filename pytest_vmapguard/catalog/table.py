"""The format of the data files: one table holds every torch version, as changes from the one before.

The first line lists the versions. Each other line is `key<TAB>version<TAB>value`, and holds from that
version until the key's next line. The value `-` says that the key is gone.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

DATA = Path(__file__).with_name("data")
_GONE = "-"


class Table:
    """Reads a row by searching the text for it, so that loading costs no more than reading the file."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.versions = tuple(text[: text.find("\n")].split()[1:])

    def get(self, key: str, version: str) -> str | None:
        reached = self._up_to(version)
        prefix = f"\n{key}\t"
        value = _GONE
        start = self._text.find(prefix)
        while start >= 0 and self._text.startswith(prefix, start):
            end = self._text.index("\n", start + 1)
            since, _, changed = self._text[start + len(prefix) : end].partition("\t")
            if since in reached:
                value = changed
            start = end
        return None if value == _GONE else value

    def rows(self, version: str) -> dict[str, str]:
        reached = self._up_to(version)
        latest = {key: value for key, since, value in self._lines() if since in reached}
        return {key: value for key, value in latest.items() if value != _GONE}

    def all_keys(self) -> frozenset[str]:
        """The keys of every version."""
        return frozenset(key for key, _, _ in self._lines())

    def _up_to(self, version: str) -> tuple[str, ...]:
        return self.versions[: self.versions.index(version) + 1]

    def _lines(self) -> list[list[str]]:
        return [line.split("\t", 2) for line in self._text.splitlines()[1:]]


@cache
def read(name: str) -> Table:
    return Table((DATA / name).read_text(encoding="utf-8"))


def render(rows_by_version: Mapping[str, Mapping[str, str]]) -> str:
    """The text of a table. The versions come oldest first."""
    lines = [" ".join(["torch", *rows_by_version])]
    for key in sorted({key for rows in rows_by_version.values() for key in rows}):
        previous = _GONE
        for version, rows in rows_by_version.items():
            value = rows.get(key, _GONE)
            if value != previous:
                lines.append(f"{key}\t{version}\t{value}")
            previous = value
    return "\n".join(lines) + "\n"
