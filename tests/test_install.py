"""The product as users get it: from a wheel, the sdist or a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import commit_all

ROOT = Path(__file__).parents[1]
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "pytest_vmapguard", "lint")
FAULTY = """
import torch, pytest_vmapguard, vmapguard_lint
def test_slow():
    assert all("installed" in package.__file__ for package in (pytest_vmapguard, vmapguard_lint))
    torch.vmap(lambda row: torch.histc(row, 3))(torch.ones(2, 3))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy)
    return copy


def requirement(kind, checkout):
    if kind == "git":
        commit_all(checkout)
        return f"git+{checkout.as_uri()}"
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=checkout)
    return str(next((checkout / "dist").iterdir()))


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_plugin_and_linter_run_when_installed(kind, checkout, suite, tmp_path_factory, monkeypatch):
    target = tmp_path_factory.mktemp("installed")
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile")
    run(*pip, "--target", target, requirement(kind, checkout), cwd=suite.root)
    shutil.rmtree(checkout / "pytest_vmapguard")
    packages = {path.name for path in target.iterdir() if not path.name.endswith(".dist-info")} - {
        "bin",
        "Scripts",
    }
    assert packages == {"pytest_vmapguard", "vmapguard_lint"}
    assert all((target / package / "py.typed").exists() for package in packages)

    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)
    suite.write("test_it.py", FAULTY)
    guarded = suite.spawn("-p", "vmapguard")
    guarded.stdout.fnmatch_lines(["FAILED test_it.py::test_slow - vmap has no batching rule*"])
    linted = suite.python("-m", "pytest_vmapguard", "lint", "--output-format=concise")
    assert (linted.ret, "test_it.py:5:" in linted.text, "VG201" in linted.text) == (1, True, True)
