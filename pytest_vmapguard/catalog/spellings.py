"""What a public spelling such as `torch.nn.functional.one_hot` does under each stack of transforms."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass

from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.facts import Facts, Signature, facts_of
from pytest_vmapguard.catalog.outcomes import Cause, Outcome, Result, Stack

Condition = Mapping[str, tuple[str, ...]]
"""For each fact that matters, the values under which the effect occurs."""

_TRAITS = ("pointwise", "view", "differentiable")
_BATCHES_FORWARD = (Stack.VMAP, Stack.VMAP_GRAD, Stack.LEGACY)
_UNMEASURED = "?"
_NO_OP = "*"
_SOMETIMES = "sometimes"


@dataclass(frozen=True)
class Effect:
    """A fallback or an error."""

    cause: Cause | None
    """Why the call raises, or None if it falls back."""
    op: str | None
    """The op that falls back or lacks a rule. None if there is none, or the arguments decide which."""
    backward: bool = False
    """Whether it happens in computing a derivative, and not in the call itself."""

    def is_refined_in(self, effects: Iterable["Effect"]) -> bool:
        """Whether one of them names the op, or the overload, that this effect leaves open."""
        prefix = "" if self.op is None else f"{self.op}."
        return any(
            other.op and other.op.startswith(prefix) for other in effects if other.backward == self.backward
        )


@dataclass(frozen=True)
class Case:
    """An effect and when it occurs."""

    effect: Effect
    condition: Condition | None
    """None where it occurs for some arguments and no fact tells for which."""

    def holds(self, facts: Facts) -> bool:
        if self.condition is None:
            return False
        return all(facts.get(fact) in values for fact, values in self.condition.items())

    def encode(self) -> str:
        effect = self.effect
        words = ["backward" if effect.backward else "forward", (effect.cause or Outcome.FALLS_BACK).value]
        words.append(effect.op or _NO_OP)
        if self.condition is None:
            return " ".join([*words, _SOMETIMES])
        return " ".join([*words, *(f"{fact}={','.join(values)}" for fact, values in self.condition.items())])

    @classmethod
    def decode(cls, text: str) -> "Case":
        phase, what, op, *terms = text.split()
        cause = None if what == Outcome.FALLS_BACK.value else Cause(what)
        effect = Effect(cause, None if op == _NO_OP else op, phase == "backward")
        if terms == [_SOMETIMES]:
            return cls(effect, None)
        pairs = (term.split("=") for term in terms)
        return cls(effect, {fact: tuple(values.split(",")) for fact, values in pairs})


@dataclass(frozen=True)
class Spelling:
    """A function, a method, the call of a module, or the construction of a distribution."""

    name: str
    result: Result
    effects: Mapping[Stack, tuple[Case, ...]]
    """Empty for a stack under which every sample was fine; a stack under which none ran is left out."""
    signature: Signature
    constructor: Signature
    pointwise: bool
    """Whether every op that it runs is tagged pointwise."""
    view: bool
    """Whether its result always shares memory with its first argument."""
    differentiable: bool

    def predict(self, stack: Stack, call: Call) -> list[Effect]:
        """The effects that this call is sure to have: an error, or else the fallbacks."""
        if stack in _BATCHES_FORWARD and self.signature.numbers and self.signature.batches_a_number(call):
            return [Effect(Cause.ITEM, None)]
        cases = self.effects.get(stack)
        if not cases:
            return []
        facts = facts_of(call, self.signature, self.constructor)
        effects = list(dict.fromkeys(case.effect for case in cases if case.holds(facts)))
        errors = [effect for effect in effects if effect.cause is not None]
        return errors[:1] or [effect for effect in effects if not effect.is_refined_in(effects)]

    def encode(self) -> dict[str, str]:
        """The rows of the table: one for the spelling, and one for each stack under which it is not fine."""
        head = [self.result.value, *(trait for trait in _TRAITS if getattr(self, trait))]
        signatures = [astuple(s) if any(astuple(s)) else () for s in (self.signature, self.constructor)]
        rows = {self.name: " ".join(head)}
        if any(signatures):
            rows[f"{self.name} signature"] = json.dumps(signatures, separators=(",", ":"), sort_keys=True)
        for stack in Stack:
            cases = self.effects.get(stack)
            row = _UNMEASURED if cases is None else "; ".join(case.encode() for case in cases)
            if row:
                rows[f"{self.name} {stack.value}"] = row
        return rows

    @classmethod
    def decode(cls, name: str, row_of: Callable[[str], str | None]) -> "Spelling | None":
        head = row_of(name)
        if head is None:
            return None
        result, *traits = head.split()
        signature, constructor = json.loads(row_of(f"{name} signature") or "[[], []]")
        rows = {stack: row_of(f"{name} {stack.value}") for stack in Stack}
        effects = {
            stack: tuple(map(Case.decode, row.split("; "))) if row else ()
            for stack, row in rows.items()
            if row != _UNMEASURED
        }
        flags = {trait: trait in traits for trait in _TRAITS}
        return cls(name, Result(result), effects, Signature(*signature), Signature(*constructor), **flags)
