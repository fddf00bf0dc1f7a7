"""The format of the data files: one table holds every torch version, as changes from the one before.

The first line lists the versions. Each other line is `key<TAB>version<TAB>value`, and holds from that
version until the key's next line. The value `-` says that the key is gone. The keys are sorted.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from functools import cache
from pathlib import Path

DATA = Path(__file__).with_name("data")
OPS = "ops.tsv"
LOOPS = "loops.tsv"
SPELLINGS = "spellings.tsv"
WRONG = "wrong.tsv"
_GONE = "-"


class VersionedTable:
    """Decodes only the lines that are asked for, so loading costs little more than reading the file."""

    def __init__(self, text: str) -> None:
        header, *self._lines = text.splitlines()
        self.versions = tuple(header.split()[1:])

    def get(self, key: str, version: str) -> str | None:
        return self.rows(version, prefix=f"{key}\t").get(key)

    def rows(self, version: str, prefix: str = "") -> dict[str, str]:
        """The rows of this version whose keys start with `prefix`."""
        reached = self.versions[: self.versions.index(version) + 1]
        lines = (line.split("\t") for line in self._starting_with(prefix))
        latest = {key: value for key, since, value in lines if since in reached}
        return {key: value for key, value in latest.items() if value != _GONE}

    def all_keys(self) -> frozenset[str]:
        """The keys of every version."""
        return frozenset(line.partition("\t")[0] for line in self._lines)

    def _starting_with(self, prefix: str) -> list[str]:
        def head(line: str) -> str:
            return line[: len(prefix)]

        start = bisect_left(self._lines, prefix, key=head)
        return self._lines[start : bisect_right(self._lines, prefix, key=head)]


@cache
def read(name: str) -> VersionedTable:
    return VersionedTable((DATA / name).read_text(encoding="utf-8"))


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
