"""The options of `vmapguard lint`, in ruff's spelling where ruff has them."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_vmapguard.errors import InputError
from vmapguard_lint.driver.settings import BASELINE, CACHE_DIR
from vmapguard_lint.output import FORMATS

_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*\})")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vmapguard lint",
        description="Find vmap faults in source files, without running them.",
        epilog="Exits 0 if nothing is found, 1 if something is, and 2 on a bad option or setting.",
        allow_abbrev=False,
    )
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="files and folders (default: .)")
    for title, options in _OPTIONS.items():
        group = parser.add_argument_group(title)
        for flag, (text, details) in options.items():
            group.add_argument(flag, help=text, **details)
    # The intermixed parser takes a path after `--` for an option.
    args = parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)
    if args.update_baseline and (args.no_baseline or args.fix or args.diff):
        raise InputError("--update-baseline does not go with --no-baseline, --fix or --diff")
    if args.baseline and not args.update_baseline and not args.baseline.exists():
        raise InputError(f"there is no baseline {args.baseline}; --update-baseline writes one")
    return args


def _listed(metavar: str) -> dict[str, Any]:
    return {
        "action": "extend",
        "type": lambda text: [item.strip() for item in _COMMA_OUTSIDE_BRACES.split(text)],
        "metavar": metavar,
    }


_FLAG: dict[str, Any] = {"action": "store_true"}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}

_OPTIONS: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "rules": {
        "--select": ("only these codes or prefixes, or ALL", _listed("CODE,...")),
        "--extend-select": ("these as well; VG002 reports unused suppressions", _listed("CODE,...")),
        "--ignore": ("not these", _listed("CODE,...")),
        "--per-file-ignores": ("not these in some files", _listed("PATTERN:CODE,...")),
        "--torch-version": ("the torch that the code runs on, such as 2.13", {"metavar": "VERSION"}),
    },
    "files": {
        "--exclude": ("leave these out, in place of the usual excludes", _listed("PATTERN,...")),
        "--extend-exclude": ("leave these out as well", _listed("PATTERN,...")),
        "--force-exclude": ("apply excludes to the paths on the command line too", _SWITCH),
        "--respect-gitignore": ("leave out what git ignores (the default)", _SWITCH),
    },
    "fixes": {
        "--fix": ("apply fixes", _FLAG),
        "--diff": ("show the fixes as a diff, and change nothing", _FLAG),
        "--unsafe-fixes": ("include fixes that may change what the code does", _SWITCH),
    },
    "baseline": {
        "--update-baseline": ("record today's findings, so that only new ones fail", _FLAG),
        "--baseline": (f"the file of known findings (default: {BASELINE})", _FILE),
        "--no-baseline": ("report known findings too", _FLAG),
    },
    "output": {
        "--output-format": ("default: full", {"choices": FORMATS, "default": "full"}),
        "--output-file": ("write the findings there", _FILE),
        "--show-coverage": ("list each vmap site as analysed or not, and why", _FLAG),
        "--exit-zero": ("exit 0 even if something is found", _FLAG),
    },
    "speed": {
        "--no-cache": ("neither read nor write the cache", _FLAG),
        "--cache-dir": (f"default: {CACHE_DIR}", {"type": Path, "metavar": "FOLDER"}),
        "--no-prefilter": ("start from every file, also if its words cannot lead to vmap", _FLAG),
    },
}
