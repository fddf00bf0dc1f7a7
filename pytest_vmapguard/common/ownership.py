"""Which source files are the user's, and which are libraries'."""

import os
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_GENERATED = ("<frozen", "<eval_with_key>", "<string>")
_root: Path | None = None


@contextmanager
def project_at(root: Path) -> Iterator[None]:
    """Take `root`, and not the working directory, as the user's project."""
    global _root
    previous, _root = _root, root
    users_file.cache_clear()
    try:
        yield
    finally:
        _root = previous
        users_file.cache_clear()


def project_root() -> Path:
    return _root or Path.cwd()


def shown(file: str) -> str:
    """The path as reports spell it: from the project's root or the packages' folder, with `/`."""
    path = Path(file)
    if installed := _within_packages(path):
        return installed.as_posix()
    root = project_root()
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


@lru_cache(maxsize=4096)
def users_file(filename: str) -> str | None:
    """The absolute path of a frame's file if it is the user's code, else None."""
    if filename.startswith("<"):
        return None if filename.startswith(_GENERATED) else filename
    path = Path(os.path.abspath(filename))  # noqa: PTH100 (resolve() would follow symlinks out of the project)
    if installed := _within_packages(path):
        # tox tests an installed copy of the project, whose lines are those of its source.
        sources = (project_root() / folder / installed for folder in ("", "src"))
        return next((str(source) for source in sources if os.path.isfile(source)), None)  # noqa: PTH113
    tools = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
    return None if any(path.is_relative_to(folder) for folder in tools) else str(path)


def _within_packages(path: Path) -> Path | None:
    for index in reversed(range(len(path.parts))):
        if path.parts[index] in _PACKAGE_FOLDERS:
            return Path(*path.parts[index + 1 :])
    return None
