"""Hears of each loop: from torch's fallback warnings, and from the guard's probes where a rule loops.

The warnings are Python's, but under `torch.ops` text on the C++ stderr.
"""

import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO

import torch

from pytest_vmapguard.catalog.loops import Loop
from pytest_vmapguard.monitor import looping_rules, scopes

_FALLBACK = re.compile(r"we have not yet implemented the batching rule for (\w+::\w+(?:\.\w+)?)")
_STDERR = 2


class Listener:
    def __init__(
        self, log: list[warnings.WarningMessage], stderr: IO[bytes], probed: scopes.Recorder
    ) -> None:
        self._log, self._stderr, self._probed = log, stderr, probed

    def take(self) -> list[str]:
        """The ops that have fallen back since the last call."""
        texts = [str(warning.message) for warning in self._log]
        self._log.clear()
        if self._stderr.tell():
            self._stderr.seek(0)
            texts.append(self._stderr.read().decode(errors="replace"))
            self._stderr.seek(0)
            self._stderr.truncate()
        return _FALLBACK.findall("\n".join(texts)) + [loop.op for loop in self._probed.take_failing()]


@contextmanager
def probing(loops: Mapping[str, Loop]) -> Iterator[None]:
    """A block in which the listeners also hear of these rules' loops."""
    with ExitStack() as undo:
        for probes in looping_rules.probe_tables(loops):
            undo.callback(probes.clear)
            probes.cover_all()
        yield


@contextmanager
def listening() -> Iterator[Listener]:
    original = os.dup(_STDERR)
    os.dup2(_spool().fileno(), _STDERR)
    torch._C._debug_only_display_vmap_fallback_warnings(True)
    probed = scopes.Recorder()
    try:
        with warnings.catch_warnings(record=True) as log, scopes.opened(probed):
            warnings.simplefilter("always")
            yield Listener(log, _spool(), probed)
    finally:
        torch._C._debug_only_display_vmap_fallback_warnings(False)
        os.dup2(original, _STDERR)
        os.close(original)


@cache
def _spool() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)
