"""The function that a line of the project lies in, named alike on every version of Python."""

import ast
import linecache
from functools import lru_cache

from pytest_vmapguard.common.function_names import definitions_of, syntax_tree

TOP_LEVEL = "<module>"


def function_at(file: str, line: int) -> str:
    """The qualified name. A lambda or a comprehension counts as the function around it."""
    around = [(first, name) for name, first, last in _bodies(_source(file)) or () if first <= line <= last]
    return max(around, key=lambda each: (each[0], len(each[1])), default=(0, TOP_LEVEL))[1]


def has_function(file: str, name: str) -> bool:
    """True too where the file cannot be parsed, and so proves nothing."""
    bodies = _bodies(_source(file))
    return bodies is None or name == TOP_LEVEL or any(name == each for each, *_ in bodies)


def _source(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@lru_cache(maxsize=256)
def _bodies(source: str) -> list[tuple[str, int, int]] | None:
    tree = syntax_tree(source)
    if tree is None:
        return None
    return [
        (name, node.body[0].lineno, node.end_lineno or node.lineno)
        for name, node in definitions_of(tree)
        if not isinstance(node, ast.Lambda)
    ]
