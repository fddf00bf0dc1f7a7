"""The facts about a call on which an effect may depend, such as `mask.batched` or `init.bias.value`.

The generator and the look-up both ask here, so a condition means the same where it is learnt and tested.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_vmapguard.catalog.calls import Argument, Call

Facts = dict[str, str]
YES, NO = "yes", "no"
CONSTRUCTOR = "init."
OPAQUE = "other"  # The value of an argument that is no plain constant.

_ABSENT = Argument.constant(None)


@dataclass(frozen=True)
class Signature:
    positional: Sequence[str] = ()
    """Where overloads name a position differently, the names are joined, as in `dim|other`."""
    keywords: Sequence[str] = ()
    defaults: Mapping[str, bool | float | str] = field(default_factory=dict)
    numbers: Sequence[str] = ()
    """The parameters that are read on the host, so that a batched tensor cannot stand for them."""

    def batches_a_number(self, call: Call) -> bool:
        # Surplus arguments spell out the last parameter, as in `x.view(2, n)`.
        last = self.positional[-1] if self.positional else "#0"
        batched = (name for name, argument in self.bind(call).items() if argument.batched)
        return any((last if name.startswith("#") else name) in self.numbers for name in batched)

    def bind(self, call: Call) -> dict[str, Argument]:
        """Each parameter's argument. One that is left out has its default, or else None."""
        bound = dict(zip(self.positional, call.args, strict=False))
        bound |= {f"#{index}": call.args[index] for index in range(len(bound), len(call.args))}
        for keyword, argument in call.kwargs.items():
            free = (name for name in self.positional if name not in bound and keyword in name.split("|"))
            bound[next(free, keyword)] = argument
        for name in (*self.positional, *self.keywords):
            if name not in bound:
                bound[name] = Argument.constant(self.defaults.get(name)) if call.complete else Argument()
        return bound


def facts_of(call: Call, signature: Signature, constructor: Signature) -> Facts:
    """What is known of the call. A fact that is not known is left out."""
    arguments = signature.bind(call)
    if call.constructor is not None:
        arguments |= {CONSTRUCTOR + name: value for name, value in constructor.bind(call.constructor).items()}
    return {key: value for key, value in _facts(call, arguments) if value is not None}


def _facts(call: Call, arguments: Mapping[str, Argument]) -> Iterator[tuple[str, str | None]]:
    yield "randomness", call.randomness
    yield "training", _yes_no(call.training)
    state = {"parameters": call.parameters, "buffers": call.buffers}
    for aspect in ("batched", "differentiated"):
        flags = [getattr(argument, aspect) for argument in (*arguments.values(), *state.values())]
        yield aspect, YES if any(flags) else None if None in flags else NO
        for name, argument in state.items():
            yield f"{name}.{aspect}", _ASPECTS[aspect](argument)
    for name, argument in arguments.items():
        for aspect, read in _ASPECTS.items():
            yield f"{name}.{aspect}", read(argument)


def _yes_no(flag: bool | None) -> str | None:
    return None if flag is None else YES if flag else NO


def _is_tensor(argument: Argument) -> bool | None:
    if argument.batched or argument.differentiated:
        return True
    return None if argument.kind is None else argument.kind in ("tensor", "tensors")


def _is_given(argument: Argument) -> bool | None:
    if argument.literal is not None:
        return argument.literal != _ABSENT.literal
    return True if argument.kind is not None or _is_tensor(argument) else None


def _value(argument: Argument) -> str | None:
    """A flag, a word or None as it is; of a number only whether it is 0, 1, negative or positive."""
    if argument.literal is None:
        return None if argument.kind in (None, "number") else OPAQUE
    if argument.kind == "number" and argument.literal not in ("True", "False"):
        number = float(argument.literal)
        return {0.0: "0", 1.0: "1"}.get(number, "negative" if number < 0 else "positive")
    return argument.literal if argument.literal.strip("'").replace("-", "_").isidentifier() else OPAQUE


_ASPECTS: dict[str, Callable[[Argument], str | None]] = {
    "batched": lambda argument: _yes_no(argument.batched),
    "differentiated": lambda argument: _yes_no(argument.differentiated),
    "given": lambda argument: _yes_no(_is_given(argument)),
    "tensor": lambda argument: _yes_no(_is_tensor(argument)),
    "list": lambda argument: argument.kind and _yes_no(argument.kind in ("tensors", "sequence")),
    "boolean": lambda argument: _yes_no(argument.boolean),
    "value": _value,
    "rank": lambda argument: None if argument.rank is None else str(argument.rank),
}
