"""Options, settings, suppressions and exit codes."""

import subprocess
import sys

import pytest

from tests.lint.workspace import BRANCH, CALLER, HELPER, OLD_IMPORT

BOTH = OLD_IMPORT + BRANCH


def test_exit_codes(workspace):
    workspace.write({"clean.py": "x = 1\n", "old.py": OLD_IMPORT})
    assert workspace.lint("clean.py").status == 0
    assert workspace.lint().status == 1
    assert workspace.lint("--exit-zero").status == 0
    missing = workspace.lint("nowhere.py")
    assert (missing.status, missing.out) == (2, "")
    assert "nowhere.py" in missing.err


def test_no_files_is_a_warning(workspace):
    run = workspace.lint()
    assert run.status == 0
    assert "no Python files" in run.err


def test_neither_torch_nor_the_code_is_imported_and_a_rerun_needs_no_parser(workspace):
    workspace.write({"a.py": BOTH + "open('ran', 'w')\n"})
    script = (
        "import sys; from pytest_vmapguard.cli import main; main(['lint', '--output-file=out'])\n"
        "print('loaded:', *(name for name in ('torch', 'pytest', 'libcst', 'rich') if name in sys.modules))"
    )
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True) for _ in range(2)]
    assert [run.stdout.splitlines()[-1] for run in runs] == ["loaded: libcst", "loaded:"]
    assert "VG101" in workspace.read("out")
    assert not (workspace.root / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "options", "codes"),
    [
        ("", [], ["VG401", "VG101"]),
        ("", ["--select", "VG1"], ["VG101"]),
        ("", ["--select=VG101, VG401"], ["VG401", "VG101"]),
        ("", ["--ignore=VG4", "--ignore=VG1"], []),
        ("", ["--select=VG101", "--ignore=VG1"], ["VG101"]),
        ("", ["--select=ALL", "--ignore=VG101"], ["VG401"]),
        ('select = ["VG4"]', [], ["VG401"]),
        ("select = []", [], []),
        ('select = ["VG4"]', ["--extend-select=VG101"], ["VG401", "VG101"]),
        ('ignore = ["VG101"]', ["--select=VG1"], ["VG101"]),
        ('ignore = ["VG101"]', ["--ignore=VG401"], []),
        ('per-file-ignores = {"tests/*" = ["VG1"]}', [], ["VG401"]),
        ('per-file-ignores = {"a.py" = ["ALL"]}', [], []),
        ('per-file-ignores = {"!src/**" = ["VG401"], "!tests/**" = ["VG101"]}', [], ["VG101"]),
        ("", ["--per-file-ignores=**/deep/*.py:VG401"], ["VG101"]),
    ],
)
def test_selection(workspace, settings, options, codes):
    workspace.write({"tests/deep/a.py": BOTH})
    workspace.configure(settings)
    assert [item["code"] for item in workspace.json(*options)] == codes


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ("", ["--select=VG9"], "no rule's code starts with 'VG9'"),
        ("", ["--ignore=vg101"], "Did you mean 'VG101'?"),
        ("", ["--select="], "no rule's code starts with ''"),
        ("", ["--per-file-ignores=VG101"], "PATTERN:CODE"),
        ("", ["--torch-version=new"], "'new' is not a version"),
        ("", ["--baseline=none.json"], "there is no baseline none.json"),
        ("", ["--update-baseline", "--fix"], "does not go with"),
        ('selct = ["VG1"]', [], "tool.vmapguard.lint.selct: unknown key. Did you mean 'select'?"),
        ('select = "VG1"', [], "select: must be a list"),
        ('ignore = ["E501"]', [], "ignore: no rule's code starts with 'E501'"),
        ('per-file-ignores = {"a.py" = "VG1"}', [], "must be a list"),
        ('exclude = ["a\\\\"]', [], "is not a valid pattern"),
        ('wrappers = ["batched"]', [], "not a dotted name"),
        ('src = ["python"]', [], "there is no folder 'python'"),
        ('baseline = ""', [], "must be a path"),
        ("select = [", [], "not valid TOML"),
    ],
)
def test_bad_option_or_setting_names_its_cause(workspace, settings, options, cause):
    workspace.configure(settings)
    run = workspace.lint(*options)
    assert (run.status, run.out) == (2, "")
    assert cause in run.err


def test_declared_wrapper(workspace):
    workspace.write(
        {"a.py": BRANCH.replace("torch.vmap", "closed.batched").replace("import torch", "import closed")}
    )
    assert workspace.found() == []
    workspace.configure('wrappers = ["closed.batched"]')
    assert workspace.found() == ["a.py:4 VG101"]


def test_nested_project_has_its_own_settings(workspace):
    inner = '[tool.vmapguard.lint]\nignore = ["VG401"]\n'
    workspace.write(
        {"a.py": BOTH, "sub/a.py": BOTH, "sub/pyproject.toml": inner, "x/pyproject.toml": "{{ a }}"}
    )
    workspace.configure('ignore = ["VG101"]')
    assert workspace.found() == workspace.found("sub/a.py", "a.py") == ["a.py:1 VG401", "sub/a.py:5 VG101"]


def test_a_package_without_settings_belongs_to_the_workspace(workspace):
    files = {"pyproject.toml": "", "lib/pyproject.toml": "", "lib/helper.py": HELPER, "lib/run.py": CALLER}
    workspace.write({**files, "x/pyproject.toml": "{{ a }}", "x/a.py": ""})
    assert workspace.lint("--update-baseline").status == 0
    assert workspace.found("lib/helper.py", "x/a.py") == []
    assert workspace.found("lib/helper.py", "--no-baseline") == ["lib/helper.py:2 VG101"]


def test_settings_are_found_from_a_subfolder(workspace, monkeypatch):
    workspace.write({"sub/a.py": BOTH})
    workspace.configure('per-file-ignores = {"sub/a.py" = ["VG101"]}')
    monkeypatch.chdir("sub")
    assert workspace.lint("--output-format=concise").out.startswith("a.py:1:23: VG401 ")
    assert workspace.found("../sub/./a.py") == ["sub/a.py:1 VG401"]


@pytest.mark.parametrize(
    ("code", "is_suppressed"),
    [
        ("from functorch import vmap  # vmapguard: ignore[VG401]", True),
        ("from functorch import vmap  # vmapguard: ignore", True),
        ("from functorch import vmap  # noqa: F401 #vmapguard:ignore[VG101, VG401] for old users", True),
        ("# vmapguard: ignore-file[VG401]\nfrom functorch import vmap", True),
        ("import functorch\n(functorch\n.vmap)  # vmapguard: ignore[VG401]", True),
        ("from functorch import (\n    vmap,  # (\n    grad,\n)  # vmapguard: ignore[VG401]", True),
        ("from functorch import vmap  # vmapguard: ignore: VG101, VG401", True),
        ("from functorch import vmap  # vmapguard: ignore since we need it", True),
        ("from functorch import vmap\nf(\n    ')',\n)  # vmapguard: ignore[VG401]", False),
        ("from functorch import (\n    vmap,\n    grad,  # vmapguard: ignore[VG401]\n)", False),
        ("from functorch import vmap  # vmapguard: ignore VG101", False),
        ("from functorch import vmap  # vmapguard: ignore=VG101", False),
        ("from functorch import vmap  # vmapguard: ignore[VG101]", False),
        ("from functorch import vmap  # vmapguard: ignore[]", False),
        ("from functorch import vmap  # vmapguard: ignored", False),
        ("from functorch import vmap; s = '# vmapguard: ignore'", False),
        ("x = 1  # vmapguard: ignore\nfrom functorch import vmap", False),
    ],
)
def test_suppression(workspace, code, is_suppressed):
    workspace.write({"a.py": code})
    assert [item["code"] for item in workspace.json()] == ([] if is_suppressed else ["VG401"])


def test_unused_suppressions(workspace):
    code = """\
        from functorch import vmap  # vmapguard: ignore[VG401, VG101]
        a = 1  # vmapguard: ignore
        b = 1  # vmapguard: ignore[VG999]
        c = 1  # vmapguard: ignore[VG301]
        d = 1  # vmapguard: ignore[VG101, VG002]
    """
    workspace.write({"a.py": code})
    assert workspace.found() == []
    found = workspace.json("--extend-select=VG002", "--ignore=VG3")
    assert [(item["location"]["row"], item["message"]) for item in found] == [
        (1, "Unused suppression of VG101"),
        (2, "Unused suppression of every rule"),
        (3, "The suppression names `VG999`, which is no rule's code"),
    ]


def test_coverage(workspace):
    workspace.write({"a.py": BRANCH + "torch.vmap(eval('f'))(torch.ones(2))\n"})
    lines = workspace.lint("--show-coverage", "--output-format=concise").out.splitlines()
    assert lines[1].startswith("a.py:8:1: vmap analysed")
    assert lines[2].startswith("a.py:9:1: vmap not analysed: ")
    assert lines[3] == "Analysed 1 of 2 sites (50%)."
    for_tools = workspace.lint("--show-coverage", "--output-format=json")
    assert for_tools.err.splitlines() == [*lines[1:4], "Of 2 sites: 1 not analysed."]
