"""What a process tells the main one. xdist sends only plain values, so these are typed dicts and tuples."""

from typing import Any, TypedDict

PlainFallback = dict[str, Any]
"""From `Fallback.to_plain`."""
PlainAllowance = tuple[str, str | None, str | None, str, str]
"""The fields of an `Allowance`."""
Place = tuple[str, str | None, int | None]
"""An op, a file and a line."""

KEY = "vmapguard"
VERIFY_KEY = "vmapguard_verify"


class PhaseFindings(TypedDict):
    fallbacks: list[PlainFallback]
    used: list[PlainAllowance]
    failing: list[Place]
    spared: bool
    """Whether a filter for warnings would have failed it, had the guard not taken torch's warning."""
    problem: str | None


class PhaseFacts(TypedDict):
    test: str
    entered_vmap: bool
    findings: PhaseFindings | None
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
