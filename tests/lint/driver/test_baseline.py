import json
import subprocess
import sys

import pytest

from tests.lint.workspace import BRANCH, CALLER, HELPER, OLD_IMPORT

FILE = "vmapguard-lint-baseline.json"


@pytest.fixture
def recorded(workspace):
    workspace.write({"helper.py": HELPER, "run.py": CALLER, "old.py": OLD_IMPORT})
    assert workspace.lint("--update-baseline").status == 0
    return workspace


def entries(workspace):
    return [
        (row["file"], row["function"], row["code"]) for row in json.loads(workspace.read(FILE))["entries"]
    ]


def test_known_findings_pass(recorded):
    assert entries(recorded) == [("helper.py", "relu", "VG101"), ("old.py", "<module>", "VG401")]
    run = recorded.lint()
    assert (run.status, run.out) == (0, "All checks passed (2 in the baseline).\n")
    assert len(recorded.found("--no-baseline")) == 2


def test_entries_survive_moved_and_reformatted_lines(recorded):
    recorded.write({"helper.py": "\n\n" + HELPER.replace("x > 0", "(\n        x>  # why\n        0\n    )")})
    assert recorded.found() == []


def test_new_finding_in_the_same_function_fails(recorded):
    recorded.write({"helper.py": HELPER.replace("    if", "    assert x < 9\n    if")})
    assert recorded.found() == ["helper.py:2 VG101"]


def test_gone_entries_are_listed_and_then_dropped(recorded):
    (recorded.root / "old.py").unlink()
    run = recorded.lint()
    assert run.status == 0
    assert "  old.py: VG401 in <module>: vmap" in run.out
    assert "0 added, 1 dropped" in recorded.lint("--update-baseline").out
    assert entries(recorded) == [("helper.py", "relu", "VG101")]


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({}, ["old.py"]),
        ({}, ["--select=VG4"]),
        ({}, ["--extend-exclude=helper.py"]),
        ({}, ["--extend-exclude=run.py"]),
        ({"run.py": CALLER + "("}, []),
        ({"run.py": CALLER + "("}, ["helper.py"]),
        ({"run.py": CALLER.encode("utf-16")}, ["helper.py"]),
    ],
)
def test_partial_run_drops_nothing(recorded, files, options):
    before = recorded.read(FILE)
    recorded.write(files)
    assert "gone" not in recorded.lint(*options).out
    recorded.lint("--update-baseline", *options)
    assert recorded.read(FILE) == before


def test_unreadable_file_is_never_known(workspace):
    workspace.write({"a.py": "(", "b.py": BRANCH})
    assert workspace.lint("--update-baseline").status == 1
    assert [finding.split()[1] for finding in workspace.found()] == ["VG001"]


def test_versions_of_torch_keep_their_own_entries(recorded):
    recorded.write({"old.py": ""})
    recorded.lint("--update-baseline", "--torch-version=2.9")
    assert [row["torch"] for row in json.loads(recorded.read(FILE))["entries"]] == [["2.9", "2.13"], ["2.13"]]


def test_known_findings_are_not_fixed(recorded):
    recorded.lint("--fix")
    assert recorded.read("old.py") == OLD_IMPORT


def test_configured_file(workspace):
    workspace.write({"old.py": OLD_IMPORT})
    workspace.configure('baseline = "ci/known.json"')
    workspace.lint("--update-baseline")
    assert "VG401" in workspace.read("ci/known.json")
    assert workspace.found() == []


def test_damaged_baseline_is_named_and_kept(recorded):
    damaged = "<<<<<<< HEAD\n" + recorded.read(FILE)
    recorded.write({FILE: damaged})
    run = recorded.lint("--update-baseline")
    assert run.status == 2
    assert "merge conflict" in run.err
    assert recorded.read(FILE) == damaged


def test_updates_at_once_keep_each_others_entries(workspace):
    names = [f"part{number}.py" for number in range(4)]
    workspace.write(dict.fromkeys(names, OLD_IMPORT))
    command = [sys.executable, "-m", "pytest_vmapguard", "lint", "--update-baseline"]
    runs = [subprocess.Popen([*command, name]) for name in names]
    assert [run.wait() for run in runs] == [0] * len(names)
    assert entries(workspace) == [(name, "<module>", "VG401") for name in names]


def test_lock_that_cannot_be_had_is_named(workspace):
    workspace.write({"old.py": OLD_IMPORT, ".vmapguard_cache": "a file, where the lock's folder belongs"})
    run = workspace.lint("--update-baseline")
    assert (run.status, f"{FILE} was not updated: cannot lock" in run.err) == (2, True)
    assert not (workspace.root / FILE).exists()
