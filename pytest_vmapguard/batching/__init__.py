"""Batching rules that replace vmap's loop. Made for production code too, so this imports no pytest."""

from pytest_vmapguard.batching.pointwise import register_pointwise
from pytest_vmapguard.batching.repairs import repair, repaired

__all__ = ["register_pointwise", "repair", "repaired"]
