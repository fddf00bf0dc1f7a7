"""What `--vmapguard-verify` costs on real suites, whether it changes their results, and what it finds.

SUITES is a JSON file: {"name": {"root": "folder", "paths": ["for PYTHONPATH"], "args": ["for pytest"]}}.
Each suite runs without the plugin, with the plugin idle, and with the option. Times are CPU seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

WAYS = {"without": ["-p", "no:vmapguard"], "off": [], "on": ["--vmapguard-verify"]}
_RESULT_FILE = "VERIFY_COST_RESULT"
_measured: dict[str, Any] = {"tests": 0.0, "outcomes": {}}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Iterator[None]:
    """This file is also a plugin of the runs that it starts."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    started = time.process_time()
    try:
        return (yield)
    finally:
        _measured["tests"] += time.process_time() - started


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _measured["outcomes"][f"{report.nodeid} {report.when}"] = report.outcome


def pytest_unconfigure() -> None:
    Path(os.environ[_RESULT_FILE]).write_text(json.dumps(_measured | {"whole": time.process_time()}))


def run(suite: dict[str, Any], options: list[str]) -> dict[str, Any]:
    paths = [str(Path(suite["root"], path)) for path in suite.get("paths", ())]
    paths += [str(Path(__file__).absolute().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        environment = os.environ | {_RESULT_FILE: str(result), "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "verify_cost"]
        done = subprocess.run(
            [*command, *options, *suite["args"]],
            cwd=suite["root"],
            env=environment,
            capture_output=True,
            text=True,
        )
        if not result.exists() or not (measured := json.loads(result.read_text()))["outcomes"]:
            raise SystemExit(f"{suite['root']}: no test ran\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return measured | {"output": done.stdout}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", type=Path, metavar="SUITES")
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="the least time counts")
    parser.add_argument("--skip-off", action="store_true", help="leave out the runs with the plugin idle")
    options = parser.parse_args()
    ways = [way for way in WAYS if not (way == "off" and options.skip_off)]
    suites = json.loads(options.suites.read_text())
    for name in options.names or suites:
        rounds = [{way: run(suites[name], WAYS[way]) for way in ways} for _ in range(options.repeats)]
        plain, verified = rounds[0]["without"]["outcomes"], rounds[0]["on"]["outcomes"]
        calls = [outcome for test, outcome in plain.items() if test.endswith(" call")]
        changed = [test for test in plain | verified if plain.get(test) != verified.get(test)]
        print(f"{name}: {calls.count('passed')} of {len(calls)} tests pass; changed: {changed or 'none'}")
        for part in ("whole", "tests"):
            least = {way: min(each[way][part] for each in rounds) for way in ways}
            ratios = ", ".join(f"{way} {least[way] / least['without']:.2f}x" for way in ways[1:])
            print(f"  {part}: {least['without']:.2f} s without the plugin, {ratios}")
        summary = rounds[0]["on"]["output"].rpartition("vmapguard verify")[2].splitlines()[1:]
        print(
            *(f"  {line}" for line in summary if line.startswith(("Che", "No", "Mis", "  "))),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
