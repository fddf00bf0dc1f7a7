"""The linter's CPU time and memory on a copy of torch's `_functorch` and `nn`.

    python benchmarks/lint_speed.py [--torchfix PATH]

torchfix pins an older libcst, so install it in a virtual environment of its own and pass its script.
It takes minutes. This needs `os.wait4`, which Windows lacks.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

LINT = [sys.executable, "-m", "pytest_vmapguard", "lint", "--output-format=json"]


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    output: bytes


def measure(command: list[str], folder: Path) -> Run:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{' '.join(command)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6, output)


def copy_corpus(target: Path) -> None:
    torch = Path(find_spec("torch").origin).parent
    for name in ("_functorch", "nn"):
        shutil.copytree(torch / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))


def show(label: str, run: Run, comparison: str = "") -> None:
    print(f"{label:28}{run.seconds:8.2f} s{run.megabytes:7.0f} MB  {comparison}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torchfix", type=Path, help="the torchfix script to compare with")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        one, ten = Path(name, "one"), Path(name, "ten")
        for target in (one, *(ten / f"copy{number}" for number in range(10))):
            copy_corpus(target)
        files = list(one.rglob("*.py"))
        print(f"{len(files)} files, {sum(path.read_bytes().count(10) for path in files):,} lines")

        measure([*LINT, "--no-cache"], one)  # Compiles the linter's own bytecode.
        show("cold", cold := measure(LINT, one))
        show("unchanged rerun", warm := measure(LINT, one), f"{warm.seconds / cold.seconds:.2f} of cold")
        show("ten times the files", large := measure(LINT, ten), f"{large.seconds / cold.seconds:.1f} x cold")
        plain = measure([*LINT, "--no-cache", "--no-prefilter"], one)
        is_same = cold.output == warm.output == plain.output
        show("no prefilter, no cache", plain, "same findings" if is_same else "OTHER FINDINGS")
        if args.torchfix:
            rival = measure([str(args.torchfix.absolute()), "--jobs=1", "."], one)
            show("torchfix", rival, f"{rival.seconds / cold.seconds:.0f} x cold")
    return int(not is_same)


if __name__ == "__main__":
    sys.exit(main())
