"""The versions of torch that a project's metadata allows."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from pytest_vmapguard.common.config import read_toml
from pytest_vmapguard.common.files import read_text


def required_version(root: Path, catalogued: tuple[str, ...]) -> str | None:
    """The newest version that the project in `root` allows, or None if it does not ask for torch."""
    allowed = next(filter(None, map(_torch_specifiers, _requirements(root))), None)
    if allowed is None:
        return None
    named = [specifier.version.removesuffix(".*") for specifier in allowed if specifier.operator != "!="]
    for version in reversed(catalogued):
        # A patch release counts too, as for `torch==2.9.1` and `torch>2.9.0,<2.10`.
        releases = [
            f"{version}.0",
            f"{version}.99",
            *(name for name in named if name.startswith(f"{version}.")),
        ]
        if any(allowed.filter(releases, prereleases=True)):
            return version
    return min(named, default=None)


def _torch_specifiers(line: str) -> SpecifierSet | None:
    try:
        requirement = Requirement(re.split(r"\s(?:#|--|\\)", line)[0].strip())
    except InvalidRequirement:
        return None  # Options, comments and paths.
    return requirement.specifier if requirement.name.lower() == "torch" else None


def _requirements(root: Path) -> Iterator[str]:
    if (path := root / "pyproject.toml").is_file():
        document = read_toml(path)
        project = document.get("project")
        if isinstance(project, dict):
            yield from _strings([project.get("dependencies"), project.get("optional-dependencies")])
        yield from _strings(document.get("dependency-groups"))
    if (path := root / "requirements.txt").is_file():
        yield from read_text(path).splitlines()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
