"""The project's vmap calls, vmappable functions and custom ops, as the linter finds them."""

import json
import subprocess
import sys
from pathlib import Path

from pytest_vmapguard.common.targets import Target
from pytest_vmapguard.errors import InputError


def targets_in(root: Path) -> list[Target]:
    """In a process of its own, so that the parser and its deep recursion stay out of the tests'."""
    command = [sys.executable, "-m", "pytest_vmapguard", "targets", "--output-format=json"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2].removeprefix("vmapguard targets: error: ")
        raise InputError(f"the project's source could not be searched: {why}")
    return [Target(**each) for each in json.loads(done.stdout)]
