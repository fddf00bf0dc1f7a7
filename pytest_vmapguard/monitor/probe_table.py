"""Keeping a probe on every op that would fall back, as ops and rules come and go."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from pytest_vmapguard.dispatch import ops
from pytest_vmapguard.dispatch.ops import can_loop, forget_python_dispatch
from pytest_vmapguard.monitor.probes import Probe


class Probes(ABC):
    """The probes at one dispatch key."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._libraries: dict[str, Any] = {}

    @abstractmethod
    def cover_all(self) -> None:
        """Probe each op that needs it and has no kernel of someone else's at the key."""

    def remove(self, name: str) -> None:
        if (library := self._libraries.pop(name, None)) is None:
            return
        ops.probed[self.key].discard(name)
        library.reset()
        self._publish(name)

    def clear(self) -> None:
        for name in list(self._libraries):
            self.remove(name)

    def _put(self, name: str, probe: object) -> None:
        self._libraries[name] = _register(name, self.key, probe)
        ops.probed[self.key].add(name)
        self._publish(name)

    def _publish(self, name: str) -> None:
        forget_python_dispatch(name)
        # Up to torch 2.9, a change at the alias key shows only after one at the key that it stands for.
        if self.key == ops.DECOMPOSITION_KEY and ops.schema(name) and not ops.has_kernel(name, ops.RULE_KEY):
            _register(name, ops.RULE_KEY, torch.library.fallthrough_kernel).reset()


class ProbeTable(Probes):
    """The probes on the fallback of `torch.vmap`, or on that of the legacy vmap.

    The former sit at an alias key, so that a rule registered later wins by itself.
    """

    def __init__(self, legacy: bool) -> None:
        super().__init__(ops.LEGACY_KEY if legacy else ops.DECOMPOSITION_KEY)
        self._legacy = legacy
        self._rule_keys = [ops.LEGACY_KEY] if legacy else [ops.RULE_KEY, ops.DECOMPOSITION_KEY]
        self._never_loop: set[str] = set()

    def cover_all(self) -> None:
        for name in [name for name in self._libraries if not name.startswith("aten::")]:
            if ops.schema(name) is None:
                self.remove(name)
        names = set(ops.all_names()).difference(self._libraries, self._never_loop)
        for key in self._rule_keys:
            names.difference_update(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        for name in names:
            self._add(name)

    def cover(self, name: str) -> None:
        """Probe an op that has just been defined, perhaps under a name that another op had."""
        self.remove(name)
        self._never_loop.discard(name)
        if not any(ops.has_kernel(name, key) for key in self._rule_keys):
            self._add(name)

    def _add(self, name: str) -> None:
        schema = ops.schema(name)
        if schema is None:
            return
        if not can_loop(schema, self._legacy):
            self._never_loop.add(name)
            return
        self._put(name, Probe(name, schema, self._legacy))


def _register(name: str, key: str, kernel: object) -> Any:
    # Not `torch.library.Library`, whose bookkeeping would refuse a user's kernel for the same key.
    library: Any = torch._C._dispatch_library("IMPL", ops.split_name(name)[0], "", "pytest_vmapguard", 0)
    library.impl(name, torch._C._dispatch_key_parse(key), kernel, True)
    return library
