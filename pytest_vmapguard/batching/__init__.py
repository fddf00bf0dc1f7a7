"""Rules that replace vmap's loop, and a vmap that runs more. For production too, so it imports no pytest."""

from pytest_vmapguard.batching.pointwise import register_pointwise
from pytest_vmapguard.batching.repairs import repair, repaired
from pytest_vmapguard.batching.splitting.entry import vmap

__all__ = ["register_pointwise", "repair", "repaired", "vmap"]
