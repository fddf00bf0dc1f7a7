"""A run's fallbacks, grouped by op and line and ranked by the time spent in them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_vmapguard.common import github
from pytest_vmapguard.common.ownership import project_root
from pytest_vmapguard.common.wording import count, listed
from pytest_vmapguard.records import LAST_RESORT, Fallback
from pytest_vmapguard.report import text


@dataclass(frozen=True)
class Hotspot:
    """All the records of one op at one line."""

    fallbacks: tuple[Fallback, ...]

    @property
    def costliest(self) -> Fallback:
        return max(self.fallbacks, key=lambda fallback: fallback.seconds)

    @property
    def seconds(self) -> float:
        return sum(fallback.seconds for fallback in self.fallbacks)

    @property
    def calls(self) -> int:
        return sum(fallback.calls for fallback in self.fallbacks)

    @property
    def tests(self) -> list[str]:
        return sorted({fallback.test for fallback in self.fallbacks if fallback.test})

    @property
    def place(self) -> str:
        return text.place(self.costliest.file, self.costliest.line)

    def facts(self) -> str:
        batch_size = max(fallback.batch_size or 0 for fallback in self.fallbacks)
        return listed(
            *sorted({text.direction(fallback) for fallback in self.fallbacks}),
            *sorted({fallback.device for fallback in self.fallbacks if fallback.device}),
            batch_size and f"batch size {batch_size}",
            count(self.calls, "call"),
            self.tests and count(len(self.tests), "test"),
            any(fallback.phase == "collect" for fallback in self.fallbacks) and "at import or collection",
            *sorted(
                {f"allowed by the {fallback.allowed_by}" for fallback in self.fallbacks if fallback.allowed}
            ),
        )


def rank(fallbacks: Iterable[Fallback]) -> list[Hotspot]:
    groups = defaultdict(list)
    for fallback in fallbacks:
        groups[fallback.op, fallback.file or "", fallback.line or 0].append(fallback)
    hotspots = [Hotspot(tuple(groups[key])) for key in sorted(groups)]
    return sorted(hotspots, key=lambda hotspot: -hotspot.seconds)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"


def lines(hotspots: Sequence[Hotspot], *, measure: bool = False) -> Iterator[str]:
    """With `measure`, replays each fallback, so no guard or repair may be active."""
    advised = set()
    for hotspot in hotspots:
        fallback = hotspot.costliest
        yield f"{duration(hotspot.seconds):>10}  {fallback.op} at {hotspot.place}"
        indent = " " * 12
        if code := text.source_line(fallback.file, fallback.line):
            yield f"{indent}| {code}"
        yield f"{indent}{hotspot.facts()}"
        if measure:
            yield f"{indent}{_measurement(fallback)}"
        if (fallback.op, fallback.legacy) not in advised:
            advised.add((fallback.op, fallback.legacy))
            yield from text.wrapped("remedy", text.remedy(fallback), indent).splitlines()
            yield from text.definition_lines(fallback.op, indent)


def annotation(hotspot: Hotspot, level: Literal["error", "warning"]) -> str:
    fallback = hotspot.costliest
    cause = "has a batching rule that loops" if text.is_in_a_rule(fallback) else "has no batching rule"
    subject = "The function cannot be batched" if fallback.op == LAST_RESORT else f"{fallback.op} {cause}"
    message = f"{subject}, so vmap runs a loop ({hotspot.facts()}).\n"
    message += text.remedy(fallback)
    if tests := hotspot.tests:
        message += f"\nSeen in {tests[0]}" + (f" and {len(tests) - 1} more" if len(tests) > 1 else "")
    file = project_root() / fallback.file if fallback.file else None
    return github.annotation(level, message, file, line=fallback.line, title=f"vmap fallback: {fallback.op}")


def _measurement(fallback: Fallback) -> str:
    from pytest_vmapguard.batching.measure import measure

    found = measure(fallback)
    if found.fallback_seconds is None or found.repaired_seconds is None:
        return f"not measured: {found.problem}"
    before, after = found.fallback_seconds, found.repaired_seconds
    return (
        f"measured speed-up of its repair: {before / after:.1f}x at batch size {found.batch_size} "
        f"({duration(before)} -> {duration(after)} a call)"
    )
