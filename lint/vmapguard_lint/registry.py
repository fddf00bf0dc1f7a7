"""All rules: the built-in ones, and those of packages with a `vmapguard_lint` entry point."""

import pkgutil
from importlib import import_module

from vmapguard_lint import rules
from vmapguard_lint.rule import Rule


def load_rules() -> dict[str, Rule]:
    modules = [
        import_module(f"{rules.__name__}.{info.name}") for info in pkgutil.iter_modules(rules.__path__)
    ]
    found = [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]
    return {rule.code: rule for rule in sorted(found, key=lambda rule: rule.code)}
