"""How a rule is declared. The declaration is also its tests, its docs page and `vmapguard rule CODE`.

Another package adds rules with an entry point in the group `vmapguard_lint`, which names a module with:

    @hookimpl
    def vmapguard_rules():
        return [my_rule]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from textwrap import dedent
from typing import TYPE_CHECKING, Any

import pluggy

from vmapguard_lint.project.spans import Edit

if TYPE_CHECKING:
    from pytest_vmapguard.catalog import Catalog
    from vmapguard_lint.project import Project

__all__ = ["Context", "Example", "Report", "Rule", "hookimpl", "rule"]

hookimpl = pluggy.HookimplMarker("vmapguard_lint")


@dataclass(frozen=True)
class Context:
    project: Project
    catalog: Catalog


@dataclass(frozen=True)
class Report:
    """What is wrong at an event, and what to write instead."""

    message: str
    help: str


@dataclass(frozen=True)
class Fix:
    """Edits to the finding's file, which are applied together or not at all."""

    title: str
    edits: tuple[Edit, ...]
    is_safe: bool = False


@dataclass
class Example:
    """A program whose faulty lines end in `# CODE`, and the same program mended."""

    bad: str
    good: str

    def __post_init__(self) -> None:
        self.bad, self.good = _block(self.bad), _block(self.good)


Check = Callable[[Any, Context], Iterable[Report]]


@dataclass(eq=False)
class Rule:
    code: str
    name: str
    summary: str
    why: str
    examples: Sequence[Example]
    on: type | tuple[type, ...] = ()
    check: Check = lambda event, context: ()

    def __post_init__(self) -> None:
        self.why = _block(self.why)


def rule(
    code: str, name: str, *, on: type | tuple[type, ...], summary: str, why: str, examples: Sequence[Example]
) -> Callable[[Check], Rule]:
    """Declare a generator of reports, which is called with each event of the types `on`."""
    return lambda check: Rule(code, name, summary, why, examples, on, check)


def _block(text: str) -> str:
    return dedent(text).strip("\n ") + "\n"
