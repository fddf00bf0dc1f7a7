"""Outcomes of earlier runs. One holds for as long as every file that its analysis read is unchanged."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast, get_args, get_origin

from pytest_vmapguard import catalog
from pytest_vmapguard.common.files import write_text
from pytest_vmapguard.errors import InputError
from vmapguard_lint.driver.lint_findings import LintOutcome
from vmapguard_lint.driver.settings import LintSettings
from vmapguard_lint.project import Module, Project

_WHOLE_RUN = "last run"
_DAMAGE = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Cache:
    """It never fails a run: what cannot be read or written is computed again."""

    def __init__(self, project: Project, settings: LintSettings, rule_files: Iterable[str]) -> None:
        self._project = project
        self._digests = {str(module.path): module.digest for module in project.modules}
        self._entries: dict[str, Any] = {}
        self._path = None
        if settings.cache_dir is not None:
            variant = _digest(settings.root, settings.torch_version, settings.coverage, sys.version_info[:2])
            self._path = settings.cache_dir / f"{variant}.json"
            # A new file can change what an import means.
            stamps = _code_stamps(rule_files)
            self._key = _digest(stamps, list(self._digests), settings.wrappers, settings.src)
            self._key = _digest(self._key, settings.devices, project.cpp.key)
            with suppress(*_DAMAGE):
                self._entries = dict(json.loads(self._path.read_bytes())[self._key])

    def whole_run(self, question: object, work: Callable[[], LintOutcome]) -> LintOutcome:
        """If no file at all has changed since the same question, even the search for starts is spared."""
        state = _digest(question, self._digests)
        with suppress(*_DAMAGE):
            if self._entries[_WHOLE_RUN]["state"] == state:
                return cast(LintOutcome, _restored(LintOutcome, self._entries[_WHOLE_RUN]["outcome"]))
        outcome = work()
        self._entries[_WHOLE_RUN] = {"state": state, "outcome": astuple(outcome)}
        self._save()
        return outcome

    def outcome(self, name: str, start: Module, work: Callable[[], LintOutcome]) -> LintOutcome:
        with suppress(*_DAMAGE):
            if self._holds(entry := self._entries[name]):
                return cast(LintOutcome, _restored(LintOutcome, entry["outcome"]))
        with self._project.reading(start) as reads:
            outcome = work()
        files = {str(module.path): module.digest for module in reads.modules}
        self._entries[name] = {"files": files, "words": sorted(reads.words), "outcome": astuple(outcome)}
        return outcome

    def _save(self) -> None:
        if self._path is None:
            return
        with suppress(InputError, OSError):
            if not self._path.parent.exists():
                write_text(self._path.parent / ".gitignore", "*\n")
            write_text(self._path, json.dumps({self._key: self._entries}, default=str))

    def _holds(self, entry: Any) -> bool:
        files = entry["files"]
        is_unchanged = all(self._digests[path] == digest for path, digest in files.items())
        return is_unchanged and all(str(m.path) in files for m in self._project.mentioning(*entry["words"]))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _code_stamps(rule_files: Iterable[str]) -> list[tuple[str, int, int]]:
    """Of the linter, its catalog, parser and rules. A version number would miss an editable install."""
    parser = find_spec("libcst")
    files = [Path(name) for name in (*rule_files, parser and parser.origin) if name]
    for folder in (Path(__file__).parents[1], Path(catalog.__file__).parent):
        files += (path for path in folder.rglob("*.*") if path.suffix != ".pyc")
    stamps = []
    for path in files:
        with suppress(OSError):
            status = path.stat()
            stamps.append((str(path), status.st_size, status.st_mtime_ns))
    return sorted(stamps)


def _restored(kind: Any, stored: Any) -> Any:
    """A value of this type, from the JSON of what `astuple` made of it."""
    if get_origin(kind) is tuple:
        return tuple(_restored(get_args(kind)[0], item) for item in stored)
    if get_origin(kind):  # Optional.
        return stored and _restored(get_args(kind)[0], stored)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(*(_restored(field.type, part) for field, part in zip(fields(kind), stored, strict=True)))
    return kind(stored)
