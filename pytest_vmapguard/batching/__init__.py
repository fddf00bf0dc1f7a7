"""Rules that replace vmap's loop, and a vmap that runs more. For production too, so it imports no pytest."""

from pytest_vmapguard.batching.custom_rules import register_folded, register_leading, register_pointwise
from pytest_vmapguard.batching.repairs import repair, repaired
from pytest_vmapguard.batching.splitting.entry import vmap
from pytest_vmapguard.batching.transforming import transformable

__all__ = [
    "register_folded",
    "register_leading",
    "register_pointwise",
    "repair",
    "repaired",
    "transformable",
    "vmap",
]
