"""All rules: the built-in ones, and those of packages with a `vmapguard_lint` entry point."""

import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module

import pluggy

from pytest_vmapguard.errors import InputError
from vmapguard_lint import rules
from vmapguard_lint.rule import Rule

_CODE = re.compile(r"[A-Z]+[0-9]+")


@dataclass(frozen=True)
class Registry:
    rules: dict[str, Rule]
    """By code, in order."""
    files: tuple[str, ...]
    """Where they are declared, so that a cache can tell when one has changed."""


class _Hooks:
    @pluggy.HookspecMarker("vmapguard_lint")
    def vmapguard_rules(self) -> Iterable[Rule]:
        """The rules that a plugin adds."""
        raise NotImplementedError


def _built_in() -> Iterator[Rule]:
    for info in pkgutil.iter_modules(rules.__path__):
        module = import_module(f"{rules.__name__}.{info.name}")
        yield from (value for value in vars(module).values() if isinstance(value, Rule))


def load_registry() -> Registry:
    manager = pluggy.PluginManager("vmapguard_lint")
    manager.add_hookspecs(_Hooks)
    try:
        manager.load_setuptools_entrypoints("vmapguard_lint")
    except Exception as error:
        raise InputError(f"a package with rules failed to load: {type(error).__name__}: {error}") from error
    declared = [rule for group in (*manager.hook.vmapguard_rules(), _built_in()) for rule in group]
    homes = {rule.check.__module__ for rule in _valid(declared)}
    files = (getattr(sys.modules.get(home), "__file__", None) for home in homes)
    by_code = {rule.code: rule for rule in sorted(declared, key=lambda rule: rule.code)}
    return Registry(by_code, tuple(sorted(filter(None, files))))


def _valid(declared: Iterable[object]) -> Iterator[Rule]:
    seen: dict[str, Rule] = {}
    for rule in declared:
        if not isinstance(rule, Rule):
            raise InputError(f"a package's vmapguard_rules() gave {rule!r}, which is not a rule")
        if not _CODE.fullmatch(rule.code):
            raise InputError(f"the code of the rule {rule.name} must be capitals, then digits: {rule.code!r}")
        if (other := seen.setdefault(rule.code, rule)) is not rule:
            raise InputError(f"the rules {other.name} and {rule.name} both have the code {rule.code}")
        yield rule
