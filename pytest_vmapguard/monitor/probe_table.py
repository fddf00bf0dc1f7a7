"""Keeping a probe on every op that would fall back, as ops and rules come and go."""

import re
from abc import ABC, abstractmethod
from typing import Any

import torch

from pytest_vmapguard.dispatch import before_rules, ops
from pytest_vmapguard.dispatch.ops import can_loop, forget_python_dispatch
from pytest_vmapguard.monitor.probes import Probe

_ALIAS_LAGS = tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 9)
# A third of torch's ops, which need no look at their schemas.
_TAKES_OUT = re.compile(r"aten::\w+\.(\w+_)?(out|grad_input)$")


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
        self._libraries[name] = ops.register_kernel(name, self.key, probe)
        ops.probed[self.key].add(name)
        self._publish(name)

    def _publish(self, name: str) -> None:
        forget_python_dispatch(name)
        # Up to torch 2.9, a change at the alias key shows only after one at the key that it stands for.
        is_hidden = _ALIAS_LAGS and self.key == ops.DECOMPOSITION_KEY
        if is_hidden and ops.schema(name) and not ops.has_kernel(name, ops.RULE_KEY):
            ops.register_kernel(name, ops.RULE_KEY, torch.library.fallthrough_kernel).reset()


class Hooks(Probes):
    """Probes that share an op's kernel with others, in front of its rule."""

    def __init__(self, stage: before_rules.Stage) -> None:
        super().__init__(before_rules.KEY)
        self._stage = stage
        self.hooked: set[str] = set()

    def hook(self, name: str, hook: before_rules.Hook) -> None:
        if before_rules.add(name, self._stage, hook):
            self.hooked.add(name)

    def remove(self, name: str) -> None:
        self.hooked.discard(name)
        before_rules.remove(name, self._stage)

    def clear(self) -> None:
        for name in list(self.hooked):
            self.remove(name)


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
        for name in [name for name in self._libraries if name[:6] != "aten::"]:
            if ops.schema(name) is None:
                self.remove(name)
        names = set(ops.all_names()).difference(self._libraries, self._never_loop)
        for key in self._rule_keys:
            names.difference_update(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        self._never_loop.update(filter(_TAKES_OUT.match, names))
        for name in names - self._never_loop:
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
