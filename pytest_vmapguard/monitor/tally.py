"""Counting fallbacks in memory that does not grow with the number of calls."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from pytest_vmapguard.records import Fallback

DescribeArguments = Callable[[], Mapping[str, Any]]
_key = attrgetter(
    "op", "file", "line", "backward", "node", "legacy", "device", "allowed_by", "phase", "fixture"
)

_lock = threading.RLock()


@dataclass
class _Count:
    first: Fallback
    calls: int = 0
    seconds: float = 0.0
    batch_size: int | None = None


class Tally:
    """One record for each op, line, autograd node, device and verdict, in the order of their first calls."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, _Count] = {}
        self.is_empty = True

    def add(self, seen: Fallback, arguments: DescribeArguments) -> None:
        key = _key(seen)
        with _lock:
            count = self._counts.get(key)
            if count is None:
                count = self._counts[key] = _Count(replace(seen, arguments=arguments()))
            self.is_empty = False
            count.calls += seen.calls
            count.seconds += seen.seconds
            if seen.batch_size is not None:
                count.batch_size = max(seen.batch_size, count.batch_size or 0)

    def records(self) -> list[Fallback]:
        with _lock:
            return [
                replace(
                    count.first, calls=count.calls or 1, seconds=count.seconds, batch_size=count.batch_size
                )
                for count in self._counts.values()
            ]
