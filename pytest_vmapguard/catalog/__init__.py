"""What vmap does with each op, and the remedy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_vmapguard.catalog.calls import Argument, Call
    from pytest_vmapguard.catalog.lookup import Catalog, load, op_names
    from pytest_vmapguard.catalog.loops import loop_in_rule
    from pytest_vmapguard.catalog.outcomes import Cause, Outcome, Result, Stack
    from pytest_vmapguard.catalog.remedies import remedy
    from pytest_vmapguard.catalog.spellings import Effect, Spelling
    from pytest_vmapguard.catalog.versions import choose_version
    from pytest_vmapguard.catalog.wrong_remedies import wrong_remedy
    from pytest_vmapguard.catalog.wrong_results import Nesting, WrongResults

__all__ = [
    "Argument",
    "Call",
    "Catalog",
    "Cause",
    "Effect",
    "Nesting",
    "Outcome",
    "Result",
    "Spelling",
    "Stack",
    "WrongResults",
    "choose_version",
    "load",
    "loop_in_rule",
    "op_names",
    "remedy",
    "wrong_remedy",
]

# Loaded on first use: a guard that sees no fallback needs only the list of rules that loop.
_MODULES = (
    "calls",
    "lookup",
    "loops",
    "outcomes",
    "remedies",
    "spellings",
    "versions",
    "wrong_remedies",
    "wrong_results",
)


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if name in (members := vars(import_module(f"{__name__}.{module}"))):
            globals()[name] = members[name]
            return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
