"""Which changes leave a cached analysis in force. One that is reused has the entry that it had."""

import json

import pytest

from tests.lint.workspace import CALLER
from vmapguard_lint.project import bodies, lexing

HELPER = """\
LIMIT = 0

def unused(x, scale=1):
    return x

def relu(x):
    return x.item() if LIMIT else x
"""


def entry_of_run(workspace):
    [file] = (workspace.root / ".vmapguard_cache").glob("*.json")
    [entries] = json.loads(file.read_text()).values()
    return [entry for name, entry in entries.items() if name.startswith("flow") and name.endswith("run.py")]


@pytest.mark.parametrize(
    "change",
    [{"new.py": "x = 1\n"}, {"helper.py": HELPER.replace("return x\n", "y = x\n    return y\n", 1)}],
    ids=["a new file", "a function that was not entered"],
)
def test_the_analysis_is_reused(workspace, change):
    workspace.write({"helper.py": HELPER, "run.py": CALLER})
    workspace.lint()
    [before] = entry_of_run(workspace)
    # What the cache answers shows this mark, and what is analysed anew does not.
    [file] = (workspace.root / ".vmapguard_cache").glob("*.json")
    file.write_text(file.read_text().replace('"vmap", true', '"vmap", false'))

    workspace.write(change)

    assert "1 not analysed" in workspace.lint().out
    assert entry_of_run(workspace)[0]["files"] == before["files"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"helper.py": HELPER.replace("LIMIT = 0", "LIMIT = 1")}, "helper.py:7"),
        ({"helper.py": HELPER.replace("if LIMIT", "if 1")}, "helper.py:7"),
        ({"helper/__init__.py": "def relu(x):\n    return x.item()\n"}, "helper/__init__.py:2"),
    ],
    ids=["the top level", "a function that was entered", "a package that hides the module"],
)
def test_the_analysis_is_made_anew(workspace, change, expected):
    workspace.write({"helper.py": HELPER, "run.py": CALLER})
    assert workspace.found() == []

    workspace.write(change)

    assert workspace.found() == [f"{expected} VG102"]


def test_a_finding_moves_with_a_function_above_it(workspace):
    faulty = HELPER.replace("LIMIT = 0", "LIMIT = 1")
    workspace.write({"helper.py": faulty, "run.py": CALLER})
    assert workspace.found() == ["helper.py:7 VG102"]

    workspace.write({"helper.py": faulty.replace("return x\n", "y = x\n    return y\n", 1)})

    assert workspace.found() == ["helper.py:8 VG102"]


def test_a_new_namesake_is_noticed(workspace):
    workspace.write(
        {"run.py": "import torch, other\ntorch.vmap(lambda x: other.load().embed(x))(torch.ones(3))"}
    )
    assert workspace.found() == []

    workspace.write({"coder.py": "class Coder:\n    def embed(self, x):\n        return x.item()\n"})

    assert workspace.found() == ["coder.py:3 VG102"]


def test_signatures_and_class_bodies_lie_outside_functions():
    text = 'class A:\n  def f(\n    a=1,\n  ):\n    """\nb"""\n    def g(): c\n  d = 2\ndef h(): e\nf = 3\n'

    parts = bodies.split(text, lexing.code_only(text))

    assert parts["f"] == '\n    """\nb"""\n    def g(): c'
    assert all(code in parts[bodies.OUTSIDE_FUNCTIONS] for code in ("a=1", "d = 2", ": e", "f = 3"))


def test_a_function_of_the_starting_file_that_begins_to_use_vmap(workspace):
    code = CALLER + "\ndef later(x):\n    return x\n"
    workspace.write({"helper.py": HELPER, "run.py": code})
    assert workspace.found() == []

    workspace.write({"run.py": code.replace("return x", "return torch.vmap(lambda r: r.item())(x)")})

    assert workspace.found() == ["run.py:7 VG102"]
