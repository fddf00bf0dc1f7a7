"""`vmapguard merge`: the reports of several CI jobs as one table."""

import argparse
import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_vmapguard.common.terminal import Grid, show
from pytest_vmapguard.common.wording import count, printable
from pytest_vmapguard.errors import InputError
from pytest_vmapguard.report import summary
from pytest_vmapguard.report.json_report import RunReport

_COLUMNS = ("time", "op", "line", "calls", "tests", "torch", "devices", "jobs", "allowed")
Row = tuple[str, ...]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="vmapguard merge", description="Merge reports into one table.")
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a file that --vmapguard-report wrote")
    parser.add_argument("--output-format", choices=("text", "markdown"), default="text")
    options = parser.parse_args(argv)
    reports = [RunReport.load(path) for path in _files(options.reports)]
    rows = list(_rows(reports))
    guarded, in_vmap = sum(r.guarded_tests for r in reports), sum(r.tests_in_vmap for r in reports)
    headline = (
        f"{count(len(reports), 'report')}: {in_vmap} of {count(guarded, 'guarded test')} "
        f"entered vmap; fallbacks at {count(len(rows), 'place')}."
    )
    table = _markdown(rows) if options.output_format == "markdown" else [Grid.headed(_COLUMNS, rows)]
    show([headline, "", *table] if rows else [headline])
    return 0


def _files(patterns: Iterable[str]) -> list[Path]:
    """Each file once. Windows' shells leave wildcards to the program."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        if not matches:
            raise InputError(f"{pattern}: no such file")
        found |= {Path(match).resolve(): Path(match) for match in matches}
    return list(found.values())


def _rows(reports: Sequence[RunReport]) -> Iterator[Row]:
    jobs = defaultdict(set)
    for number, report in enumerate(reports):
        for fallback in report.fallbacks:
            jobs[fallback.op, fallback.file, fallback.line].add(number)
    for hotspot in summary.rank(fallback for report in reports for fallback in report.fallbacks):
        first = hotspot.costliest
        seen_in = [reports[number] for number in sorted(jobs[first.op, first.file, first.line])]
        allowed = {fallback.allowed for fallback in hotspot.fallbacks}
        cells = (
            summary.duration(hotspot.seconds),
            first.op,
            hotspot.place,
            str(hotspot.calls),
            str(len(hotspot.tests)),
            _listed(report.torch for report in seen_in),
            _listed(fallback.device for fallback in hotspot.fallbacks),
            f"{len(seen_in)} of {len(reports)}",
            "partly" if len(allowed) == 2 else "yes" if True in allowed else "no",
        )
        yield tuple(map(printable, cells))


def _listed(values: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, values))) or "-"


def _markdown(rows: Sequence[Row]) -> Iterator[str]:
    for row in (_COLUMNS, ("---",) * len(_COLUMNS), *rows):
        escaped = (re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", cell) for cell in row)
        yield f"| {' | '.join(escaped)} |"
