"""A folder of files, and the `vmapguard` command run on it in this process."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from pytest_vmapguard.cli import main

OLD_IMPORT = "from functorch import vmap\n"
BRANCH = """\
import torch

def relu(x):
    if x > 0:
        return x
    return x * 0

torch.vmap(relu)(torch.randn(3))
"""
HELPER = """\
def relu(x):
    if x > 0:
        return x
    return x * 0
"""
CALLER = """\
import torch
from helper import relu

torch.vmap(relu)(torch.randn(3))
"""


@dataclass
class Run:
    status: int
    out: str
    err: str


class Workspace:
    def __init__(self, root, capsys):
        self.root = root
        self._capsys = capsys

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def configure(self, settings):
        self.write({"pyproject.toml": f"[tool.vmapguard.lint]\n{dedent(settings)}\n"})

    def command(self, *argv):
        status = main(list(argv))
        return Run(status, *self._capsys.readouterr())

    def lint(self, *argv):
        return self.command("lint", "--torch-version=2.13", *argv)

    def json(self, *argv):
        run = self.lint("--output-format=json", *argv)
        assert run.status in (0, 1), run.err
        return json.loads(run.out)

    def found(self, *argv):
        """As `file:row CODE`."""
        names = [
            (Path(item["filename"]).relative_to(self.root).as_posix(), item) for item in self.json(*argv)
        ]
        return [f"{name}:{item['location']['row']} {item['code']}" for name, item in names]

    def marked(self):
        """The lines that end in a comment such as `# VG101`, in the form of `found`."""
        return [
            f"{path.relative_to(self.root).as_posix()}:{row} {mark[1]}"
            for path in sorted(self.root.rglob("*.py"))
            for row, line in enumerate(path.read_text("utf-8").splitlines(), 1)
            if (mark := re.search(r"# (VG\d+)$", line))
        ]


def notebook(*cells, language="python"):
    """A cell that starts with `# ` is Markdown."""
    listed = [
        {
            "cell_type": "markdown" if cell.startswith("# ") else "code",
            "source": cell.splitlines(keepends=True),
        }
        for cell in cells
    ]
    document = {"cells": listed, "metadata": {"language_info": {"name": language}}, "nbformat": 4}
    return json.dumps(document, indent=1).encode()
