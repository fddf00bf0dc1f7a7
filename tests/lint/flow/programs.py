"""Small programs, what the linter says of them, and what happens when they run."""

import json
import re
import runpy
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from pytest_vmapguard.cli import main
from pytest_vmapguard.guarding import capture

MARK = re.compile(r"  # (VG\d{3})$")
TORCH = ".".join(torch.__version__.split(".")[:2])
PRELUDE = """\
import collections, contextlib, copy, dataclasses, functools, itertools, math, operator, random, typing
import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from functools import partial
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap

X, Y, U = torch.rand(3, 4), torch.rand(3, 4), torch.rand(4)
N = torch.tensor([1, 3, 2])
"""


@dataclass(frozen=True)
class Run:
    """The lines of the program on the stack of its error, innermost last, and those that fell back."""

    error: Exception | None
    raised_on: tuple[int, ...]
    fell_back_on: frozenset[int]

    @property
    def is_clean(self):
        return self.error is None and not self.fell_back_on


def marks(source):
    lines = enumerate(source.splitlines(), 1)
    return {(row, mark[1]) for row, line in lines if (mark := MARK.search(line))}


def findings(folder, source, version=TORCH):
    """The rows and codes of the flow rules' findings, and of any failure to lint."""
    (folder / "program.py").write_text(source)
    report = folder / "findings.json"
    options = [f"--torch-version={version}", "--no-cache", "--output-format=json", f"--output-file={report}"]
    main(["lint", str(folder), *options])
    return {(f["location"]["row"], f["code"]) for f in json.loads(report.read_text()) if f["code"] < "VG300"}


def run(folder, source):
    path = folder / "program.py"
    path.write_text(source)
    error, rows = None, ()
    with torch.random.fork_rng(), warnings.catch_warnings(), capture() as captured:
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        try:
            runpy.run_path(str(path), run_name="program")
        except Exception as raised:
            frames = traceback.extract_tb(raised.__traceback__)
            error, rows = raised, tuple(frame.lineno for frame in frames if frame.filename == str(path))
    return Run(error, rows, frozenset(fallback.line for fallback in captured.fallbacks))


def cases():
    """Each `## name` section of the files in cases/, as a whole program."""
    found = {}
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        for section in re.split(r"^## ", path.read_text(), flags=re.MULTILINE)[1:]:
            name, _, body = section.partition("\n")
            found[f"{path.stem}: {name}"] = PRELUDE + body.rstrip() + "\n"
    return found
