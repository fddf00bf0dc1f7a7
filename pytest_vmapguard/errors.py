"""The error for bad input, which every entry point prints without a traceback."""

from collections.abc import Callable, Iterable


class InputError(ValueError):
    """An option, setting, argument or file that cannot be used. The message names the cause."""


class BlindGuardError(RuntimeError):
    """The guard cannot see fallbacks on the installed torch, so a clean run would mean nothing."""


def did_you_mean(word: str, known: Iterable[str], shown_as: Callable[[str], str] = str) -> str:
    """A sentence to append that names the closest known word, or nothing if none is close."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {shown_as(matches[0])!r}?" if matches else ""
