"""Keeping a probe on every op that would fall back, as ops and rules come and go."""

import re
from typing import Any

import torch

from pytest_vmapguard.dispatch import ops
from pytest_vmapguard.dispatch.probes import Probe, forget_python_dispatch

_ALIASED = re.compile(r"Tensor\([^)]*\)")
_TENSOR_LIST = re.compile(r"Tensor(\([^)]*\))?\??\[")
_TENSOR_RESULTS = re.compile(r"\(?Tensor( \w+)?(, Tensor( \w+)?)*\)?")
_WRITTEN = r"Tensor\([^)]*![^)]*\)( \w+)?"
_IN_PLACE = re.compile(rf"{_WRITTEN}(,.*)?\) -> {_WRITTEN}")


def can_loop(schema: ops.FunctionSchema, legacy: bool = False) -> bool:
    """Whether the fallback takes an op of this schema, and does not raise.

    From the schema's text, which is ten times as fast to read as its objects.
    """
    signature = str(schema).partition("(")[2]
    if legacy:  # It takes a list of optional tensors, which is how ops get their indices.
        signature = signature.replace("Tensor?[]", "list")
    parameters, _, results = signature.rpartition(") -> ")
    if "Tensor" not in parameters or _TENSOR_LIST.search(signature):
        return False
    if aliased := len(_ALIASED.findall(signature)):
        return aliased == 2 and _IN_PLACE.fullmatch(signature) is not None
    return _TENSOR_RESULTS.fullmatch(results) is not None


class ProbeTable:
    """The probes of `torch.vmap`, or those of the legacy vmap.

    The former sit at an alias key, so that a rule registered later wins by itself.
    """

    def __init__(self, legacy: bool) -> None:
        self._legacy = legacy
        self.key = ops.LEGACY_KEY if legacy else ops.DECOMPOSITION_KEY
        self._rule_keys = [ops.LEGACY_KEY] if legacy else [ops.RULE_KEY, ops.DECOMPOSITION_KEY]
        self._libraries: dict[str, Any] = {}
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

    def remove(self, name: str) -> None:
        if (library := self._libraries.pop(name, None)) is None:
            return
        ops.probed[self.key].discard(name)
        library.reset()
        self._publish(name)

    def clear(self) -> None:
        for name in list(self._libraries):
            self.remove(name)

    def _add(self, name: str) -> None:
        schema = ops.schema(name)
        if schema is None:
            return
        if not can_loop(schema, self._legacy):
            self._never_loop.add(name)
            return
        self._libraries[name] = _register(name, self.key, Probe(name, schema, self._legacy))
        ops.probed[self.key].add(name)
        self._publish(name)

    def _publish(self, name: str) -> None:
        forget_python_dispatch(name)
        # Up to torch 2.9, a change at the alias key shows only after one at the key that it stands for.
        if not self._legacy and ops.schema(name) is not None and not ops.has_kernel(name, ops.RULE_KEY):
            _register(name, ops.RULE_KEY, torch.library.fallthrough_kernel).reset()


def _register(name: str, key: str, kernel: object) -> Any:
    # Not `torch.library.Library`, whose bookkeeping would refuse a user's kernel for the same key.
    library: Any = torch._C._dispatch_library("IMPL", ops.split_name(name)[0], "", "pytest_vmapguard", 0)
    library.impl(name, torch._C._dispatch_key_parse(key), kernel, True)
    return library
