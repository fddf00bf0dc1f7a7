"""The programs in cases/: the linter reports exactly their marked lines, and torch agrees with the marks."""

import pytest
import torch

from pytest_vmapguard import catalog
from tests.lint.flow import programs

CASES = programs.cases()
MARKED_FOR = "2.13"
# These are reported where they can be mended, which is not where torch notices them.
SHOW_ELSEWHERE = {"VG109", "VG111", "VG202"}


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_the_marked_lines_are_reported(tmp_path, source):
    assert programs.findings(tmp_path, source, MARKED_FOR) == programs.marks(source)


@pytest.mark.skipif(
    catalog.load(programs.TORCH).version != programs.TORCH, reason="this torch has no catalog"
)
@pytest.mark.skipif(torch.__version__ < "2.9", reason="the cases use what torch 2.9 added")
@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_torch_fails_where_the_linter_says(tmp_path, source):
    is_marked_version = programs.TORCH == MARKED_FOR
    found = programs.marks(source) if is_marked_version else programs.findings(tmp_path, source)

    run = programs.run(tmp_path, source)

    codes = {code for _, code in found} - {"VG112"}
    if codes or is_marked_version:  # Another torch may have faults of its own, which may go unreported.
        assert run.is_clean == (not codes), run
    if is_marked_version and codes - SHOW_ELSEWHERE:
        assert {row for row, _ in found} & {*run.raised_on[-1:], *run.fell_back_on}, run
