"""`vmapguard audit MODULE`: lists the ops that a module registers, with rule, tag and mutation."""

import argparse
import importlib.util
import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch

from pytest_vmapguard.audit.findings import brief
from pytest_vmapguard.audit.target import Target
from pytest_vmapguard.common.terminal import Grid, Paragraph, show
from pytest_vmapguard.common.wording import count
from pytest_vmapguard.dispatch import op_calls, ops
from pytest_vmapguard.dispatch.ops import can_loop
from pytest_vmapguard.errors import InputError

_SHARED_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|dll|pyd)$")
_HEADINGS = ("op", "batching rule", "pointwise tag", "mutates")
_ADD_A_RULE = "Add one with torch.library.register_vmap. `pytest --vmapguard-audit` tries the one-line rules."
_ONLY_DECLARED = "This is what is declared. check_op or pytest --vmapguard-audit tests that it is true."


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    before = _custom_ops()
    for module in options.modules:
        _load(module)
    targets = [Target(op) for name in sorted(_custom_ops() - before) if (op := ops.find(name))]
    without_rule = [target for target in targets if not ops.has_batching_rule(target.name)]
    if options.output_format == "json":
        print(json.dumps([_facts(target) for target in targets], indent=2))
    elif not targets:
        show([f"Importing {', '.join(options.modules)} registers no op."])
    else:
        totals = f"{count(len(targets), 'op')}, {len(without_rule)} without a batching rule."
        notes = [_ADD_A_RULE] * bool(without_rule) + [_ONLY_DECLARED]
        show([Grid.headed(_HEADINGS, map(_row, targets)), "", totals, *map(Paragraph, notes)])
    return int(options.strict and bool(without_rule))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vmapguard audit", description="Import modules, and list the ops that they register."
    )
    parser.add_argument(
        "modules",
        nargs="+",
        metavar="MODULE",
        help="a dotted name, or the path of a .py file or a shared library",
    )
    parser.add_argument("--output-format", choices=("table", "json"), default="table")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if an op has no batching rule")
    return parser


def _custom_ops() -> set[str]:
    return {name for name in ops.all_names() if op_calls.is_custom(name) and ops.schema(name)}


def _load(module: str) -> None:
    """Import as `python -m` or `python FILE` would find it, with what it prints kept out of the table."""
    is_library = bool(_SHARED_LIBRARY.search(module))
    is_file = is_library or module.endswith(".py")
    if is_file and not Path(module).is_file():
        raise InputError(f"there is no file {module}")
    folder = str(Path(module).parent.absolute() if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            if is_library:
                torch.ops.load_library(module)
            elif is_file:
                _import_file(Path(module))
            else:
                importlib.import_module(module)
    except (Exception, SystemExit) as error:
        # torch hides the loader's reason, such as a missing symbol, behind an error of its own.
        reason = error.__cause__ if is_library and error.__cause__ else error
        raise InputError(f"cannot {'load' if is_library else 'import'} {module}: {brief(reason)}") from None
    finally:
        sys.path.remove(folder)


def _import_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    # A Library takes its ops with it when its module is collected.
    sys.modules[path.stem if path.stem not in sys.modules else str(path)] = module
    spec.loader.exec_module(module)


def _vmap(target: Target) -> str:
    if ops.has_batching_rule(target.name):
        return "rule"
    return "fallback" if can_loop(target.schema) else "raises"


def _facts(target: Target) -> dict[str, object]:
    return {
        "op": target.name,
        "vmap": _vmap(target),
        "pointwise": target.is_tagged,
        "mutates": target.mutated,
    }


def _row(target: Target) -> tuple[str, ...]:
    rule = {"rule": "yes", "fallback": "no: vmap loops", "raises": "no: vmap raises"}[_vmap(target)]
    return target.name, rule, "yes" if target.is_tagged else "no", ", ".join(target.mutated) or "-"
