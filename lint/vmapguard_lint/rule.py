"""How a rule is declared. The declaration is also its tests, its docs page and `vmapguard rule CODE`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from textwrap import dedent
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_vmapguard.catalog import Catalog
    from vmapguard_lint.project import Project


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
class Example:
    """A program whose faulty lines end in `# CODE`, and the same program mended."""

    bad: str
    good: str


Check = Callable[[Any, Context], Iterable[Report]]


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    summary: str
    why: str
    examples: tuple[Example, ...]
    on: type | tuple[type, ...]
    check: Check


def rule(
    code: str, name: str, *, on: type | tuple[type, ...], summary: str, why: str, examples: Sequence[Example]
) -> Callable[[Check], Rule]:
    """Declare a generator of reports, which is called with each event of the types `on`."""
    tidy = tuple(Example(_block(example.bad), _block(example.good)) for example in examples)
    return lambda check: Rule(code, name, summary, _block(why), tidy, on, check)


def _block(text: str) -> str:
    return dedent(text).strip("\n ") + "\n"
