"""Writes the table of wrong rules in docs/verify.md from the catalog."""

import re
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from pytest_vmapguard.catalog.wrong_results import Nesting, compared_versions, wrong_results_of

PAGE = Path(__file__).parents[1] / "docs" / "verify.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end -->)", re.DOTALL)


def table() -> str:
    """One row for each rule and stretch of versions in which it is wrong for the same calls."""
    rows = []
    by_version = {version: faults(version) for version in compared_versions()}
    for op in sorted({op for found in by_version.values() for op in found}):
        for cells, group in groupby(by_version, lambda version, op=op: by_version[version].get(op)):
            if cells:
                rows.append(f"| `{op}` | {', '.join(group)} | {cells} |\n")
    head = "| rule | torch | reached from | under |\n| --- | --- | --- | --- |\n"
    return f"Compared on torch {', '.join(by_version)}.\n\n{head}{''.join(rows)}"


def faults(version: str) -> dict[str, str]:
    names, nestings = defaultdict(set), defaultdict(set)
    for name, found in wrong_results_of(version).items():
        for nesting, cases in found.cases.items():
            for case in cases:
                names[case.effect.op].add(name.rpartition(".")[2])
                nestings[case.effect.op].add(nesting)
    return {
        op: ", ".join(f"`{name}`" for name in sorted(names[op]))
        + " | "
        + ", ".join(f"`{each.value}`" for each in Nesting if each in nestings[op])
        for op in names
    }


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
