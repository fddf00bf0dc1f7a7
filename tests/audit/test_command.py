import json
import sys

import pytest

from pytest_vmapguard.cli import main

MODULE = """\
import torch
print("loading")
LIBRARY = torch.library.Library("listed", "FRAGMENT")
LIBRARY.define("squash(Tensor x) -> Tensor", tags=(torch.Tag.pointwise,))
LIBRARY.define("total.rows(Tensor x) -> Tensor")
LIBRARY.define("swap(Tensor(a!) left, Tensor(b!) right) -> ()")
torch.library.register_vmap("listed::squash", lambda info, dims, x: (x, dims[0]), lib=LIBRARY)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "listed_ops.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    if module := sys.modules.pop("listed_ops", None):
        module.LIBRARY._destroy()


@pytest.mark.parametrize("module", ["listed_ops", "listed_ops.py"])
def test_table(project, capsys, module):
    assert main(["audit", module]) == 0
    assert capsys.readouterr().out.splitlines()[:6] == [
        "op                  batching rule    pointwise tag  mutates",
        "listed::squash      yes              yes            -",
        "listed::swap        no: vmap raises  no             left, right",
        "listed::total.rows  no: vmap loops   no             -",
        "",
        "3 ops, 2 without a batching rule.",
    ]


def test_json_and_strict(project, capsys):
    assert main(["audit", "listed_ops", "--strict", "--output-format=json"]) == 1
    swap = json.loads(capsys.readouterr().out)[1]
    assert swap == {"op": "listed::swap", "vmap": "raises", "pointwise": False, "mutates": ["left", "right"]}


def test_module_without_ops(capsys):
    assert main(["audit", "json"]) == 0
    assert "registers no op" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "words"),
    [("absent", "No module named 'absent'"), ("absent.py", "no file absent.py"), ("exits", "SystemExit: 3")],
)
def test_module_that_cannot_be_imported(project, capsys, module, words):
    (project / "exits.py").write_text("raise SystemExit(3)")
    assert main(["audit", module]) == 2
    assert words in capsys.readouterr().err
