"""What a public spelling such as `torch.nn.functional.one_hot` does under each stack of transforms."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.outcomes import Cause, Result, Stack


@dataclass(frozen=True)
class Effect:
    """A fallback or an error."""

    cause: Cause | None
    """Why the call raises, or None if it falls back."""
    op: str | None
    """The op that falls back, or that the error names."""
    backward: bool = False
    """Whether it happens in computing a derivative, and not in the call itself."""


@dataclass(frozen=True)
class Spelling:
    name: str
    result: Result
    effects: Mapping[Stack, tuple[Effect, ...]]

    def predict(self, stack: Stack, call: Call) -> list[Effect]:
        """The effects that this call is sure to have."""
        return list(self.effects.get(stack, ()))
