"""The hook, installed by real pre-commit into an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import commit_all
from tests.lint.workspace import CALLER, HELPER, OLD_IMPORT

ROOT = Path(__file__).parents[3]
SHIPPED = ("pyproject.toml", "README.md", "LICENSE", ".pre-commit-hooks.yaml")


def test_hook_finds_the_vmap_call_for_a_changed_helper(workspace, tmp_path):
    pytest.importorskip("pre_commit")
    hooks = tmp_path / "hooks"
    for package in ("pytest_vmapguard", "lint/vmapguard_lint"):
        shutil.copytree(ROOT / package, hooks / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SHIPPED:
        shutil.copy(ROOT / name, hooks)
    commit_all(hooks)
    workspace.write({"helper.py": HELPER, "run.py": CALLER, "vendored/old.py": OLD_IMPORT})
    workspace.configure('extend-exclude = ["vendored"]')
    commit_all(workspace.root)

    # try-repo deletes the hook's environment, so pip's log must tell what was in it.
    log = tmp_path / "pip.log"
    settings = {"PRE_COMMIT_HOME": str(tmp_path / "home"), "PIP_LOG": str(log), "PIP_COMPILE": "0"}
    command = ["pre_commit", "try-repo", str(hooks), "vmapguard", "--files", "helper.py", "vendored/old.py"]
    done = subprocess.run(
        [sys.executable, "-m", *command], env=os.environ | settings, capture_output=True, text=True
    )

    assert done.returncode == 1, done.stdout
    assert "--> helper.py:2:8" in done.stdout
    assert "= run.py:4:1" in done.stdout
    assert "VG401" not in done.stdout
    installed = log.read_text("utf-8").rpartition("Successfully installed")[2].splitlines()[0].split()
    assert "libcst" in {name.rpartition("-")[0] for name in installed}
    assert not any(name.startswith("torch") for name in installed)
