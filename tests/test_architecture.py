"""torch's private API stays in two folders. The order of imports is in .importlinter."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pytest_vmapguard"
PRIVATE = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._(?!_)")


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_torchs_private_api_is_used_only_in_dispatch_and_monitor():
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(map(PRIVATE.match, dotted_names(path)))
    }
    assert users == {"dispatch", "monitor"}
