"""GitHub Actions' workflow commands, which put a message on a line of a pull request."""

import os
from pathlib import Path
from typing import Literal

_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = {**_IN_MESSAGE, **str.maketrans({":": "%3A", ",": "%2C"})}


def annotation(
    level: Literal["error", "warning", "notice"], message: str, file: Path | None, **properties: object
) -> str:
    """One command line. `properties` are GitHub's: title, line, col, endLine, endColumn."""
    named = {"file": None if file is None else _in_workspace(file), **properties}
    listed = ",".join(
        f"{key}={str(value).translate(_IN_PROPERTY)}" for key, value in named.items() if value is not None
    )
    return f"::{level} {listed}::{message.translate(_IN_MESSAGE)}"


def _in_workspace(file: Path) -> str:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
    file = file.absolute()
    return (file.relative_to(workspace) if file.is_relative_to(workspace) else file).as_posix()
