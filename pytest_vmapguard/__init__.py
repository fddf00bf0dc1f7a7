"""Find the code that `torch.vmap` runs as a slow loop, or cannot run at all.

PYTEST_DONT_REWRITE: else pytest warns when it is started from a program that has imported this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_vmapguard import batching as batching
    from pytest_vmapguard.audit import check_inplacing, check_op, check_vmap, diagnose
    from pytest_vmapguard.decorators import allow_fallback, no_fallback
    from pytest_vmapguard.guarding import FallbackError, Guard, MismatchError, Verification, guard, verify
    from pytest_vmapguard.records import Fallback, Mismatch
    from pytest_vmapguard.vmappable_marker import vmappable

__all__ = [
    "Fallback",
    "FallbackError",
    "Guard",
    "Mismatch",
    "MismatchError",
    "Verification",
    "allow_fallback",
    "check_inplacing",
    "check_op",
    "check_vmap",
    "diagnose",
    "guard",
    "no_fallback",
    "verify",
    "vmappable",
]

# Loaded on first use: pytest imports this package in every run, and the linter must not load torch.
_HOMES = {
    "Fallback": "records",
    "FallbackError": "guarding",
    "Guard": "guarding",
    "Mismatch": "records",
    "MismatchError": "guarding",
    "Verification": "guarding",
    "allow_fallback": "decorators",
    "check_inplacing": "audit",
    "check_op": "audit",
    "check_vmap": "audit",
    "diagnose": "audit",
    "guard": "guarding",
    "no_fallback": "decorators",
    "vmappable": "vmappable_marker",
    "verify": "guarding",
}


def __getattr__(name: str) -> Any:
    if name == "batching":  # Remedies spell it `pytest_vmapguard.batching.repair(...)`.
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
