"""Which rules are on, by ruff's logic: later sources override earlier ones, and the longer prefix wins."""

from collections.abc import Collection
from dataclasses import dataclass

from pytest_vmapguard.errors import InputError, did_you_mean
from vmapguard_lint.driver.lint_findings import UNREADABLE, UNUSED_SUPPRESSION


@dataclass(frozen=True)
class Selection:
    """One source's prefixes: the config's or the command line's."""

    select: tuple[str, ...] | None = None
    extend_select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()


def prefixes(selectors: Collection[str], codes: Collection[str]) -> tuple[str, ...]:
    """The selectors as prefixes of codes, each of which must match a rule."""
    found = tuple("" if selector == "ALL" else selector for selector in selectors)
    for selector, prefix in zip(selectors, found, strict=True):
        if not selector or not any(code.startswith(prefix) for code in codes):
            hint = did_you_mean(selector.upper(), [*codes, "ALL"])
            raise InputError(f"no rule's code starts with {selector!r}.{hint} `vmapguard rule` lists them.")
    return found


def enabled_codes(codes: Collection[str], *sources: Selection) -> frozenset[str]:
    enabled = set(codes) - {UNUSED_SUPPRESSION}
    for source in sources:
        if source.select is not None:
            enabled = set()
        steps = [(prefix, False) for prefix in (*(source.select or ()), *source.extend_select)]
        steps += [(prefix, True) for prefix in source.ignore]
        for prefix, is_ignored in sorted(steps, key=lambda step: (len(step[0]), step[1])):
            matching = {code for code in codes if code.startswith(prefix)}
            enabled = enabled - matching if is_ignored else enabled | matching
    # As with ruff's syntax errors: a file that was not read must not pass for a clean one.
    return frozenset(enabled | {UNREADABLE})
