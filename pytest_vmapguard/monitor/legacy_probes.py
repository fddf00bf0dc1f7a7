"""The probes on the legacy vmap's fallback. The guard and the repair share them, as an op has one kernel."""

import sys
import threading

import torch

from pytest_vmapguard.monitor.probe_table import ProbeTable


class _SharedTable(ProbeTable):
    def __init__(self) -> None:
        super().__init__(legacy=True)
        self._holders = 0
        self._scanned_at: tuple[int, int] | None = None

    def hold(self) -> None:
        with lock:
            self._holders += 1

    def cover_new(self) -> None:
        """Scan the dispatcher only if ops may have come."""
        with lock:
            if self._scanned_at != (now := (len(sys.modules), len(torch.library._defs))):
                self._scanned_at = now
                self.cover_all()

    def clear(self) -> None:
        """Give up one hold. The probes go with the last."""
        with lock:
            self._holders -= 1
            if not self._holders:
                self._scanned_at = None
                super().clear()


lock = threading.RLock()
table = _SharedTable()
