"""The JSON report of a run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_vmapguard.common.files import parse_versioned_json, read_text, write_text
from pytest_vmapguard.common.ownership import shown
from pytest_vmapguard.errors import InputError
from pytest_vmapguard.records import Fallback
from pytest_vmapguard.report import summary, text

FORMAT_VERSION = 1
_PHASES = (None, "collect", "setup", "call", "teardown")
_FIELD_TYPES: dict[str, Any] = {
    "op": str,
    **dict.fromkeys(("test", "file", "device", "allowed_by"), str | None),
    **dict.fromkeys(("line", "batch_size"), int | None),
    "calls": int,
    "allowed": bool,
    "seconds": int | float,
}


@dataclass(frozen=True)
class RunReport:
    fallbacks: Sequence[Fallback]
    torch: str | None
    guarded_tests: int = 0
    tests_in_vmap: int = 0

    def save(self, path: Path) -> None:
        """Times stand apart from the records, so that two runs of one suite give the same `fallbacks`."""
        document = {
            "version": FORMAT_VERSION,
            "torch": self.torch,
            "guarded_tests": self.guarded_tests,
            "tests_in_vmap": self.tests_in_vmap,
            "fallbacks": [_row(fallback) for fallback in sorted(self.fallbacks, key=_order)],
            "timings": [_timing(hotspot) for hotspot in summary.rank(self.fallbacks)],
        }
        write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: Path) -> "RunReport":
        content = read_text(path)
        if not content.strip():
            raise InputError(f"{path} is empty; the job that should have written it may have been killed")
        document = parse_versioned_json(path, content, "report", FORMAT_VERSION)
        timings = _records(path, document, "timings") if "timings" in document else []
        seconds = {(timing.op, timing.file, timing.line): timing.seconds for timing in timings}
        # A line's time is known only as a sum, so its first record carries all of it.
        fallbacks = [
            replace(found, seconds=seconds.pop((found.op, found.file, found.line), 0.0))
            for found in _records(path, document, "fallbacks")
        ]
        counts = [document.get(name, 0) for name in ("guarded_tests", "tests_in_vmap")]
        if not all(isinstance(number, int) for number in counts):
            raise InputError(f'{path}: "guarded_tests" and "tests_in_vmap" must be whole numbers')
        return cls(fallbacks, document.get("torch") and str(document["torch"]), *counts)


def _order(fallback: Fallback) -> tuple[Any, ...]:
    place = (fallback.file or "", fallback.line or 0, fallback.op, fallback.device or "")
    return (fallback.test or "", _PHASES.index(fallback.phase), *place)


def _row(fallback: Fallback) -> dict[str, Any]:
    row: dict[str, Any] = {"test": None, **fallback.to_plain(), "remedy": text.remedy(fallback)}
    del row["seconds"]
    for located in (row, row["vmap_call"], row["inside"]):
        if located and located["file"]:
            located["file"] = shown(located["file"])
    return row


def _timing(hotspot: summary.Hotspot) -> dict[str, Any]:
    row = _row(hotspot.costliest)
    return {"op": row["op"], "file": row["file"], "line": row["line"], "seconds": hotspot.seconds}


def _records(path: Path, document: dict[str, Any], key: str) -> list[Fallback]:
    if not isinstance(document.get(key), list):
        raise InputError(f'{path} is not a vmapguard report: it has no list "{key}"')
    return [_record(row, f'{path}: entry {number} of "{key}"') for number, row in enumerate(document[key], 1)]


def _record(row: Any, where: str) -> Fallback:
    try:
        fallback = Fallback.from_plain(row)
    except (TypeError, ValueError):
        raise InputError(f"{where} is not a record of a fallback") from None
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(getattr(fallback, name), kind):
            raise InputError(f'{where} has {getattr(fallback, name)!r} for "{name}"')
    return fallback
