"""The examples of the flow rules do on real torch what their pages say."""

import pytest
import torch

from pytest_vmapguard import MismatchError, verify
from tests.lint.flow import programs
from vmapguard_lint.driver.registry import load_registry

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="the examples are written for torch 2.9")

EXAMPLES = {
    f"{code}-{number}": example
    for code, rule in load_registry().rules.items()
    for number, example in enumerate(rule.examples)
    if "VG100" < code < "VG300"
}
FALL_BACK = ("VG201", "VG202", "VG204")


def examples(keep):
    return pytest.mark.parametrize("name", [name for name in EXAMPLES if keep(name[:5])])


def own_ops(source, test):
    """A custom op stays registered, so each test defines its own."""
    return source.replace("vg204::", f"vg204_{test}::")


@examples(lambda code: code not in (*FALL_BACK, "VG112", "VG206"))
def test_the_bad_example_raises(tmp_path, name):
    error = programs.run(tmp_path, EXAMPLES[name].bad).error
    assert isinstance(error, (RuntimeError, ValueError, IndexError))


@examples(lambda code: code in FALL_BACK)
def test_the_bad_example_falls_back(tmp_path, name):
    run = programs.run(tmp_path, own_ops(EXAMPLES[name].bad, "bad"))

    assert run.error is None
    assert run.fell_back_on


@examples(lambda code: code == "VG112")
def test_only_the_bad_example_gives_every_sample_the_same_number(name):
    def distinct_rows(source):
        *body, call = source.splitlines()
        namespace = {}
        exec("\n".join(body), namespace)
        return len(eval(call, namespace).unique(dim=0))

    assert distinct_rows(EXAMPLES[name].bad) == 1
    assert distinct_rows(EXAMPLES[name].good) > 1


@examples(lambda code: code == "VG206")
def test_only_the_bad_example_is_wrong(name):
    with pytest.raises(MismatchError), verify():
        exec(EXAMPLES[name].bad, {})
    with verify():
        exec(EXAMPLES[name].good, {})


@examples(lambda code: True)
def test_the_good_example_runs_cleanly(tmp_path, name):
    run = programs.run(tmp_path, own_ops(EXAMPLES[name].good, "good"))

    assert run.is_clean, run
