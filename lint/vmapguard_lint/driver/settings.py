"""`[tool.vmapguard.lint]` and the command line, merged."""

import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_vmapguard import catalog
from pytest_vmapguard.config import Table
from pytest_vmapguard.errors import InputError
from vmapguard_lint.driver.lint_findings import UNREADABLE
from vmapguard_lint.driver.selection import Selection, enabled_codes, prefixes
from vmapguard_lint.project.discovery import Patterns, is_pattern

KEYS = (
    *("select", "extend-select", "ignore", "per-file-ignores"),
    *("exclude", "extend-exclude", "force-exclude", "respect-gitignore"),
    *("src", "wrappers", "baseline", "cache-dir", "unsafe-fixes"),
)
BASELINE = "vmapguard-lint-baseline.json"
CACHE_DIR = ".vmapguard_cache"


@dataclass(frozen=True)
class LintSettings:
    root: Path
    torch_version: str
    enabled: frozenset[str]
    per_file_ignores: tuple[tuple[Patterns, tuple[str, ...]], ...] = ()
    exclude: tuple[Patterns, ...] = ()
    default_exclude: bool = True
    has_extra_excludes: bool = False
    """Whether the command line leaves out more than the project does."""
    force_exclude: bool = False
    respect_gitignore: bool = True
    src: tuple[Path, ...] = ()
    wrappers: tuple[str, ...] = ()
    baseline: Path | None = None
    cache_dir: Path | None = None
    unsafe_fixes: bool = False
    prefilter: bool = True
    coverage: bool = False

    def is_enabled(self, code: str, path: Path) -> bool:
        ignoring = (patterns for patterns, ignored in self.per_file_ignores if code.startswith(ignored))
        return code == UNREADABLE or (code in self.enabled and not any(p.verdict(path) for p in ignoring))


def read_settings(config: Table, root: Path, args: Namespace, codes: Collection[str]) -> LintSettings:
    """`config` is `[tool.vmapguard]`. Its paths start at the root, and those of `args` right here."""
    table = config.table("lint")
    table.refuse_unknown(KEYS)

    def switch(key: str, default: bool) -> bool:
        choices = (getattr(args, key.replace("-", "_")), table.flag(key), default)
        return next(choice for choice in choices if choice is not None)

    baseline = _path(table, "baseline", root, args.baseline, BASELINE)
    cache_dir = _path(table, "cache-dir", root, args.cache_dir, CACHE_DIR)
    return LintSettings(
        root=root,
        torch_version=catalog.choose_version(args.torch_version, config),
        enabled=enabled_codes(codes, _configured(table, codes), _given(args, codes)),
        per_file_ignores=tuple(_per_file_ignores(table.table("per-file-ignores"), args, codes)),
        exclude=tuple(_excludes(table, args)),
        default_exclude=args.exclude is None and table.texts("exclude") is None,
        has_extra_excludes=bool(args.exclude or args.extend_exclude),
        force_exclude=switch("force-exclude", False),
        respect_gitignore=switch("respect-gitignore", True),
        src=tuple(_source_folders(table)),
        wrappers=_wrappers(table),
        baseline=None if args.no_baseline else baseline,
        cache_dir=None if args.no_cache else cache_dir,
        unsafe_fixes=switch("unsafe-fixes", False),
        prefilter=not args.no_prefilter,
        coverage=args.show_coverage,
    )


def _path(table: Table, key: str, root: Path, given: Path | None, default: str) -> Path:
    configured = table.text(key)
    if configured is not None and (not configured or "\0" in configured):
        raise table.error(key, f"must be a path, not {configured!r}")
    return given.resolve() if given else root / (configured or default)


def _prefixes_at(table: Table, key: str, codes: Collection[str]) -> tuple[str, ...]:
    selectors = table.texts(key) or ()
    try:
        return prefixes(selectors, codes)
    except InputError as error:
        raise table.error(key, str(error)) from None


def _configured(table: Table, codes: Collection[str]) -> Selection:
    select, extend, ignore = (
        _prefixes_at(table, key, codes) for key in ("select", "extend-select", "ignore")
    )
    return Selection(select if "select" in table.values else None, extend, ignore)


def _given(args: Namespace, codes: Collection[str]) -> Selection:
    select, extend, ignore = (
        prefixes(given or (), codes) for given in (args.select, args.extend_select, args.ignore)
    )
    return Selection(None if args.select is None else select, extend, ignore)


def _per_file_ignores(
    table: Table, args: Namespace, codes: Collection[str]
) -> Iterator[tuple[Patterns, tuple[str, ...]]]:
    if args.per_file_ignores is None:
        for pattern in table.values:
            yield (
                _files(table.root, pattern, f"{table.path}: {table.name}"),
                _prefixes_at(table, pattern, codes),
            )
    for pair in args.per_file_ignores or ():
        pattern, _, code = pair.rpartition(":")
        if not pattern:
            raise InputError(f"--per-file-ignores takes PATTERN:CODE, not {pair!r}")
        yield _files(Path.cwd(), pattern, "--per-file-ignores"), prefixes([code], codes)


def _files(base: Path, pattern: str, source: str) -> Patterns:
    return _patterns(base, ["*", pattern] if pattern.startswith("!") else [pattern], source)


def _excludes(table: Table, args: Namespace) -> Iterator[Patterns]:
    for key in ("extend-exclude",) if args.exclude else ("exclude", "extend-exclude"):
        if lines := table.texts(key):
            yield _patterns(table.root, lines, f"{table.path}: {table.name}.{key}")
    if given := [*(args.exclude or ()), *(args.extend_exclude or ())]:
        yield _patterns(Path.cwd(), given, "--exclude")
        # A bare name holds at any depth, also in a project that lies outside the current folder.
        yield Patterns(table.root, [line for line in given if "/" not in line.rstrip("/")])


def _patterns(base: Path, lines: Iterable[str], source: str) -> Patterns:
    inside = f"{base.as_posix()}/"
    lines = [f"/{line.removeprefix(inside)}" if line.startswith(inside) else line for line in lines]
    lines = [each for line in lines for each in _alternatives(line)]
    for line in lines:
        if not is_pattern(line):
            raise InputError(f"{source}: {line!r} is not a valid pattern")
    return Patterns(base, lines)


def _alternatives(pattern: str) -> list[str]:
    """`{tests,docs}/*`, as ruff takes it, stands for two patterns."""
    group = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if group is None:
        return [pattern]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return [each for choice in group[1].split(",") for each in _alternatives(before + choice + after)]


def _source_folders(table: Table) -> Iterator[Path]:
    for name in table.texts("src") or ():
        if not (table.root / name).is_dir():
            raise table.error("src", f"there is no folder {name!r}")
        yield (table.root / name).resolve()


def _wrappers(table: Table) -> tuple[str, ...]:
    names = table.texts("wrappers") or ()
    for name in names:
        if "." not in name or not all(part.isidentifier() for part in name.split(".")):
            raise table.error("wrappers", f'{name!r} is not a dotted name such as "mylib.batching.batched"')
    return names
