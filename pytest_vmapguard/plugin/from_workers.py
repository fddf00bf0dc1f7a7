"""What a process tells the main one. xdist sends only plain values, so these are typed dicts and tuples."""

from typing import Any, TypedDict

import pytest

PlainFallback = dict[str, Any]
"""From `Fallback.to_plain`."""
PlainAllowance = tuple[str, str | None, str | None, str, str]
"""The fields of an `Allowance`."""
Place = tuple[str, str | None, int | None]
"""An op, a file and a line."""

KEY = "vmapguard"
VERIFY_KEY = "vmapguard_verify"


class PhaseFacts(TypedDict):
    test: str
    fallbacks: list[PlainFallback]
    entered_vmap: bool
    used: list[PlainAllowance]
    failing: list[Place]
    spared: bool
    """Whether a filter for warnings would have failed it, had the guard not taken torch's warning."""
    problem: str | None
    ran_through: bool


class CollectionFacts(TypedDict):
    fallbacks: list[PlainFallback]
    used: list[PlainAllowance]
    tests: list[str]
    declared: list[tuple[PlainAllowance, list[str]]]
    bad_markers: list[str]


class VerifyFacts(TypedDict):
    mismatches: list[dict[str, Any]]
    """From `Mismatch.to_plain`."""
    coverage: dict[str, Any]
    """From `Coverage.to_plain`."""


def facts_on(report: pytest.TestReport) -> PhaseFacts | None:
    return getattr(report, KEY, None)
