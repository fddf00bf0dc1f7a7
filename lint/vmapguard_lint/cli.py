"""`vmapguard lint`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from vmapguard_lint.engine import check
from vmapguard_lint.project import Project


def main(argv: Sequence[str]) -> int:
    from pytest_vmapguard import catalog

    parser = argparse.ArgumentParser()
    parser.add_argument("path", type=Path)
    parser.add_argument("--torch-version", default="2.13")
    args, _ = parser.parse_known_args(argv)
    found = sorted(set(check(Project(args.path.resolve()), catalog.load(args.torch_version))))
    rows = [
        {
            "code": f.code,
            "message": f.message,
            "filename": str(f.span.path),
            "location": {"row": f.span.row, "column": f.span.column},
        }
        for f in found
    ]
    print(json.dumps(rows, indent=2))
    return int(bool(rows))
