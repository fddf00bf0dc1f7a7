"""The rules of torch's that loop over the batch inside, without a warning. They count as fallbacks."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from pytest_vmapguard.catalog import data_files

_RANDOMNESS = "randomness="


@dataclass(frozen=True)
class Loop:
    """When a rule loops."""

    batched: tuple[str, ...]
    """If any of these arguments is batched, by their names in the schema."""
    randomness: str | None = None
    """Or, for an op that draws numbers and takes no tensor, under this `randomness=`."""

    def occurs(self, batched: Collection[str], randomness: str) -> bool:
        return randomness == self.randomness or any(name in batched for name in self.batched)

    def in_words(self) -> str:
        if self.randomness:
            return f"if randomness is {self.randomness!r}"
        return "if " + " or ".join(f"`{name}`" for name in self.batched) + " is batched"

    def encode(self) -> str:
        return _RANDOMNESS + self.randomness if self.randomness else " ".join(self.batched)

    @classmethod
    def decode(cls, row: str) -> "Loop":
        return cls((), row.removeprefix(_RANDOMNESS)) if _RANDOMNESS in row else cls(tuple(row.split()))


@cache
def loops_of(version: str) -> dict[str, Loop]:
    """By overload, for a catalogued version of torch."""
    return {name: Loop.decode(row) for name, row in data_files.read(data_files.LOOPS).rows(version).items()}


def loop_in_rule(op: str) -> Loop | None:
    """When the overload's rule loops, in the newest version of torch in which it does."""
    versions = reversed(data_files.read(data_files.LOOPS).versions)
    return next(filter(None, (loops_of(version).get(op) for version in versions)), None)
