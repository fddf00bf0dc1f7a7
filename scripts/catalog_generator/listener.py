"""Hears torch's fallback warnings: Python warnings, but under `torch.ops` text on the C++ stderr."""

import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO

import torch

_FALLBACK = re.compile(r"we have not yet implemented the batching rule for (\w+::\w+(?:\.\w+)?)")
_STDERR = 2


class Listener:
    def __init__(self, log: list[warnings.WarningMessage], stderr: IO[bytes]) -> None:
        self._log, self._stderr = log, stderr

    def take(self) -> list[str]:
        """The ops that have fallen back since the last call."""
        texts = [str(warning.message) for warning in self._log]
        self._log.clear()
        if self._stderr.tell():
            self._stderr.seek(0)
            texts.append(self._stderr.read().decode(errors="replace"))
            self._stderr.seek(0)
            self._stderr.truncate()
        return _FALLBACK.findall("\n".join(texts))


@contextmanager
def listening() -> Iterator[Listener]:
    original = os.dup(_STDERR)
    os.dup2(_spool().fileno(), _STDERR)
    torch._C._debug_only_display_vmap_fallback_warnings(True)
    try:
        with warnings.catch_warnings(record=True) as log:
            warnings.simplefilter("always")
            yield Listener(log, _spool())
    finally:
        torch._C._debug_only_display_vmap_fallback_warnings(False)
        os.dup2(original, _STDERR)
        os.close(original)


@cache
def _spool() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)
