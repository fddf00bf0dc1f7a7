import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_vmapguard import catalog
from pytest_vmapguard.catalog.required import required_version
from pytest_vmapguard.catalog.versions import catalogued, nearest
from pytest_vmapguard.common import config
from pytest_vmapguard.errors import InputError

SPARSE = ("2.6", "2.9", "2.13", "2.14")


def choose(folder, flag=None, pyproject=""):
    (folder / "pyproject.toml").write_text(pyproject)
    return catalog.choose_version(flag, config.load(folder))


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [("2.13", "2.13"), ("2.9.1", "2.9"), ("2.13.0+cpu", "2.13"), ("2.14.0a0+git1f", "2.14"), ("1.13", "2.6")],
)
def test_nearest(asked, chosen):
    assert nearest(asked) == chosen


def test_a_later_torch_gets_the_newest_data():
    assert nearest("2.99") == nearest("3.0") == catalogued()[-1]


def test_the_flag_beats_the_config_which_beats_the_installed_torch(tmp_path):
    configured = '[tool.vmapguard]\ntorch-version = "2.6"\n'
    assert choose(tmp_path, "2.9", configured) == "2.9"
    assert choose(tmp_path, None, configured) == "2.6"
    required = '[project]\ndependencies = ["torch==2.6.0"]\n'
    assert choose(tmp_path, None, required) == nearest(importlib.metadata.version("torch"))


@pytest.mark.parametrize("bad", ["", "2", "latest", "2.x", ">=2.9", "2.9 ", "2." + "9" * 5000])
def test_a_bad_flag_is_named(tmp_path, bad):
    with pytest.raises(InputError, match=r"--torch-version: .* is not a version of torch"):
        choose(tmp_path, bad)


@pytest.mark.parametrize(("value", "problem"), [('"new"', "not a version"), ("2.10", "a string in quotes")])
def test_a_bad_setting_is_named(tmp_path, value, problem):
    with pytest.raises(InputError, match=rf"pyproject.toml: tool.vmapguard.torch-version: .*{problem}"):
        choose(tmp_path, None, f"[tool.vmapguard]\ntorch-version = {value}\n")


@pytest.mark.parametrize(
    ("requirement", "version"),
    [
        ("torch>=2.6", "2.14"),
        ("torch==2.9.1", "2.9"),
        ("torch==2.9.1+cpu", "2.9"),
        ("Torch ~= 2.9.0", "2.9"),
        ("torch==2.13.*", "2.13"),
        ("torch>2.9.0,<2.10", "2.9"),
        ("torch[opt-einsum]<2.14; python_version >= '3.10'", "2.13"),
        ("torch==2.4.1", "2.4.1"),
        ("torch", None),
        ("torchvision==0.21", None),
    ],
)
def test_the_required_version_is_the_newest_allowed(tmp_path, requirement, version):
    (tmp_path / "pyproject.toml").write_text(f'[project]\ndependencies = ["numpy", "{requirement}"]\n')
    assert required_version(tmp_path, SPARSE) == version


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[project.optional-dependencies]\nml = ["torch<2.10"]'),
        ("pyproject.toml", '[dependency-groups]\ndev = [{include-group = "test"}, "torch<2.10"]'),
        ("requirements.txt", "# pinned\n-r base.txt\n./local\ntorch==2.9.1  # for the cluster\n"),
        ("requirements.txt", "torch==2.9.1 \\\n    --hash=sha256:00\n"),
    ],
)
def test_where_a_requirement_is_found(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert required_version(tmp_path, SPARSE) == "2.9"


@pytest.mark.parametrize(
    ("pyproject", "chosen"), [('project.dependencies = ["torch==2.9.1"]', "2.9"), ("project = 1", None)]
)
def test_without_torch_the_requirement_decides_and_else_the_newest(tmp_path, monkeypatch, pyproject, chosen):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not (Path(entry) / "torch").is_dir()])
    assert choose(tmp_path, None, pyproject) == (chosen or catalogued()[-1])


def test_the_catalog_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from pytest_vmapguard.cli import op_command; op_command.main(['histc']);"
        "print(sorted({'torch', 'pytest', 'libcst'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "[]"
