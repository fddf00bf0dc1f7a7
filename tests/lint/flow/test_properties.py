"""Random programs are run, and the linter and the guard are held against what happened."""

import re
import warnings
from contextlib import suppress

import pytest
import torch

from pytest_vmapguard.guarding import capture
from tests.lint.flow import generator, programs

BATCHES = [range(start, start + 60) for start in range(0, 240, 60)]


def valid_programs(folder, seeds):
    found = [generator.generate(seed) for seed in seeds]
    return [p.source for p in found if programs.run(folder, p.without_vmap).error is None]


def execute(source):
    torch.manual_seed(0)
    with suppress(RuntimeError):
        exec(compile(source, "generated.py", "exec"), {})


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_the_linter_reports_what_happens_and_nothing_else(tmp_path, seeds):
    outcomes = set()
    for source in valid_programs(tmp_path, seeds):
        run, found = programs.run(tmp_path, source), programs.findings(tmp_path, source)

        errors = {row for row, code in found if code < "VG200" or code == "VG203"}
        if run.error is None:
            assert not errors, source
            assert bool(found) == bool(run.fell_back_on), source
            assert {row for row, code in found if code == "VG201"} <= run.fell_back_on, source
        else:
            assert min(errors, default=None) == run.raised_on[-1], source
        outcomes.add("clean" if run.is_clean else "raises" if run.error else "falls back")

    assert outcomes == {"clean", "raises", "falls back"}


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_the_guard_sees_the_fallbacks_that_torch_warns_of(tmp_path, seeds):
    seen = 0
    for source in valid_programs(tmp_path, seeds):
        with torch.random.fork_rng(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            execute(source)
        with torch.random.fork_rng(), warnings.catch_warnings(), capture() as guard:
            warnings.simplefilter("ignore")
            execute(source)

        named = [(re.search(r"batching rule for (\S+)\. ", str(w.message)), w) for w in caught]
        warned = [(op[1], warning) for op, warning in named if op]
        assert {fallback.op for fallback in guard.fallbacks} == {op for op, _ in warned}, source
        placed = {(op, warning.lineno) for op, warning in warned if warning.filename == "generated.py"}
        assert placed <= {(fallback.op, fallback.line) for fallback in guard.fallbacks}, source
        seen += len(warned)

    assert seen
