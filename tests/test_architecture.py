"""Imports go one way, and torch's private API has one home."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pytest_vmapguard"


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offenders(folder, forbidden, *, but=()):
    files = [
        path for path in folder.rglob("*.py") if not any(path.is_relative_to(folder / name) for name in but)
    ]
    assert files
    return [
        (str(path.relative_to(ROOT)), name)
        for path in files
        for name in imports(path)
        if re.match(forbidden, name)
    ]


def test_shared_parts_need_neither_torch_nor_the_guard():
    for name in ("catalog", "formats"):
        assert (
            offenders(PACKAGE / name, r"torch\b|pytest_vmapguard\.(?!(config|errors|formats|catalog)\b)")
            == []
        )


def test_only_the_plugin_imports_pytest_and_nothing_imports_the_plugin_or_the_linter():
    assert offenders(PACKAGE, r"_?pytest\b|pytest_vmapguard\.plugin", but=["plugin"]) == []
    assert offenders(PACKAGE, r"vmapguard_lint|libcst|_pytest") == []


def test_dispatch_lies_below_the_features():
    assert (
        offenders(PACKAGE / "dispatch", r"pytest_vmapguard\.(audit|batching|report|guarding|decorators)")
        == []
    )


def test_torchs_private_api_is_used_in_dispatch_only():
    private = r"torch(\.\w+)*\._(?!_)"
    assert offenders(PACKAGE, private, but=["dispatch"]) == []
    for path in PACKAGE.rglob("*.py"):
        if not path.is_relative_to(PACKAGE / "dispatch"):
            used = [
                ast.unparse(node)
                for node in ast.walk(ast.parse(path.read_bytes()))
                if isinstance(node, ast.Attribute)
            ]
            assert [
                name for name in used if re.match(private, name) and not name.startswith("torch.ops.")
            ] == [], path
