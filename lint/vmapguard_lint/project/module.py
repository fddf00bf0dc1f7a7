"""One Python file or notebook: its text and, on demand, its tree."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vmapguard_lint.project.source import Source, Unreadable, decode

if TYPE_CHECKING:
    import libcst as cst


class Module:
    """There is one for each path of a project, so modules compare and hash by identity."""

    def __init__(self, path: Path, name: str, is_package: bool) -> None:
        self.path = path
        self.name = name
        self.is_package = is_package
        self.problem: Unreadable | None = None

    def __repr__(self) -> str:
        return f"<module {self.name}>"

    @cached_property
    def source(self) -> Source:
        try:
            return Source("") if self.path.is_dir() else decode(self.path.read_bytes())
        except Unreadable as problem:
            self.problem = problem
            return Source("")

    @cached_property
    def tree(self) -> cst.Module:
        """Empty for a namespace package, and for a file that cannot be used: `problem` then says why."""
        import libcst as cst

        try:
            return cst.parse_module(self.source.text)
        except cst.ParserSyntaxError as error:
            self.problem = Unreadable(error.message, error.editor_line, error.editor_column)
            return cst.Module([])

    def code(self, node: cst.CSTNode, limit: int = 60) -> str:
        """The node's source on one line, shortened for a message."""
        text = " ".join(self.tree.code_for_node(node).split())
        return text if len(text) <= limit else f"{text[: limit - 3]}..."
