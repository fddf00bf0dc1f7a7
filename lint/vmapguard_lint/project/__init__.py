"""A project's files, their modules and imports. Nothing here loads libcst until a tree is needed."""

from vmapguard_lint.project.module import Module
from vmapguard_lint.project.project import Project

__all__ = ["Module", "Project"]
