"""Starting and stopping the watch on torch: the probes, and the hooks that keep them current."""

import atexit
import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from pytest_vmapguard.dispatch import muting, ops
from pytest_vmapguard.dispatch.ops import HAS_GET_KERNEL
from pytest_vmapguard.dispatch.patching import (
    around_each_vmap,
    hidden_from_compile,
    nesting_function,
    never_compiled,
    patch,
)
from pytest_vmapguard.monitor import (
    backward_passes,
    callsite,
    legacy_probes,
    looping_rules,
    scopes,
    selfcheck,
)
from pytest_vmapguard.monitor.probe_table import Probes, ProbeTable
from pytest_vmapguard.monitor.torch_warning import recording_warnings

_C: Any = torch._C
_lock = legacy_probes.lock


class _Watch:
    def __init__(self) -> None:
        self.undo = ExitStack()
        self.entries = 0
        self.tables = [ProbeTable(legacy=False)]
        self._on_rules = looping_rules.probe_tables(looping_rules.catalogued())
        self._scanned_at: int | None = None
        self._python_kernels = torch.library._impls

    def install(self) -> None:
        self.undo.callback(self._remove_probes)
        # First, since the proof counts on the hooks as any other op does.
        self._hook_vmap()
        self._hook_registrations()
        backward_passes.follow(self.undo)
        ops.load_python_rules()
        self.refresh()
        selfcheck.prove(self.undo)
        around_each_vmap(self.undo, self._watch_legacy_vmap, legacy=True)
        self.entries = 0

    @hidden_from_compile
    def refresh(self) -> None:
        """Scan the dispatcher if ops may have come, with an import, or rules may have gone."""
        with _lock:
            if self._scanned_at != (now := len(sys.modules) - len(self._python_kernels)):
                self._scanned_at = now
                for table in (*self.tables, *self._on_rules):
                    table.cover_all()

    def add(self, table: Probes) -> None:
        self._on_rules.append(table)
        table.cover_all()

    def discard(self, table: Probes) -> None:
        self._on_rules.remove(table)
        table.clear()

    def _remove_probes(self) -> None:
        for tables in (self.tables, self._on_rules):
            while tables:
                tables.pop().clear()

    def _hook_vmap(self) -> None:
        owner, name = nesting_function("increment")
        enter = getattr(owner, name)
        modules, kernels = sys.modules, self._python_kernels

        # The only code that vmapped ops with rules pay for.
        @never_compiled
        def entering(batch_size: int, randomness: str) -> Any:
            self.entries += 1
            if self._scanned_at != len(modules) - len(kernels):
                self.refresh()
            return enter(batch_size, randomness)

        patch(self.undo, owner, name, entering)

    def _watch_legacy_vmap(self, undo: ExitStack) -> None:
        if not scopes.any_wants_fallbacks() or callsite.CallStack().is_gradchecks_vmap():
            return
        self.entries += 1
        if HAS_GET_KERNEL:
            # It needs twice as many probes as torch.vmap, and most suites never use it.
            with _lock:
                if len(self.tables) == 1:
                    legacy_probes.table.hold()
                    self.tables.append(legacy_probes.table)
                    self._scanned_at = None
            self.refresh()
            return
        muting.make_torch_ops_warn(undo)
        if not _C._debug_only_are_vmap_fallback_warnings_enabled():
            undo.enter_context(recording_warnings())
            _C._debug_only_display_vmap_fallback_warnings(True)
            undo.callback(_C._debug_only_display_vmap_fallback_warnings, False)

    def _hook_registrations(self) -> None:
        """Ops and rules can appear at any time, even inside the mapped function."""
        library: Any = torch.library.Library
        namespaces: Any = type(torch.ops)
        define, impl, destroy = library.define, library.impl, library._destroy
        load_library = namespaces.load_library

        @functools.wraps(define)
        def defining(lib: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
            result = define(lib, schema, *args, **kwargs)
            self._cover(_qualified(lib.ns, schema.partition("(")[0].strip()))
            return result

        @functools.wraps(impl)
        def implementing(lib: Any, op_name: Any, fn: Any, dispatch_key: str = "", **kwargs: Any) -> Any:
            if name := op_name if isinstance(op_name, str) else ops.name_of(op_name):
                self._make_way(_qualified(lib.ns, name), dispatch_key or lib.dispatch_key)
            return impl(lib, op_name, fn, dispatch_key, **kwargs)

        @functools.wraps(destroy)
        def destroying(lib: Any) -> None:
            destroy(lib)
            self._scanned_at = None

        @functools.wraps(load_library)
        def loading(*args: Any, **kwargs: Any) -> None:
            load_library(*args, **kwargs)
            self._scanned_at = None
            self.refresh()

        patch(self.undo, library, "define", defining)
        patch(self.undo, library, "impl", implementing)
        patch(self.undo, library, "_destroy", destroying)
        patch(self.undo, namespaces, "load_library", loading)

    @hidden_from_compile
    def _cover(self, name: str) -> None:
        with _lock:
            for table in self.tables:
                table.cover(name)
            for hooks in self._on_rules:  # They belong to an op that had this name before.
                hooks.remove(name)

    @hidden_from_compile
    def _make_way(self, name: str, key: str) -> None:
        """torch warns when a kernel overrides another at the same key, so the probe goes first."""
        with _lock:
            self._scanned_at = None
            for table in (*self.tables, *self._on_rules):
                if table.key == key:
                    table.remove(name)


_watch: _Watch | None = None


def start() -> None:
    """Make sure that the probes are in, and current. They stay until `stop`, idle while no guard is open.

    Raises if they do not see a known fallback.
    """
    global _watch
    with _lock:
        if _watch is None:
            with ExitStack() as on_failure:
                watch = _Watch()
                on_failure.callback(watch.undo.close)
                watch.install()
                on_failure.pop_all()
            _watch = watch
        _watch.refresh()


def is_started() -> bool:
    return _watch is not None


@atexit.register
def stop() -> None:
    """Leave torch as it was, unless a guard is still open."""
    global _watch
    with _lock:
        if _watch is not None and not scopes.any_open():
            _watch.undo.close()
            _watch = None


@contextmanager
def keeping(table: Probes) -> Iterator[None]:
    """Keep further probes in, and current, for a while. The watch has been started."""
    watch = _watch
    assert watch is not None
    with _lock:
        watch.add(table)
    try:
        yield
    finally:
        with _lock, suppress(ValueError):
            watch.discard(table)


def vmap_entries() -> int:
    """A number that grows whenever a vmap is entered."""
    return _watch.entries if _watch else 0


@contextmanager
def uncounted() -> Iterator[None]:
    """For vmap calls of our own, which must not make a test seem to have entered vmap."""
    before = vmap_entries()
    try:
        yield
    finally:
        if _watch:
            _watch.entries = before


def blind_spots() -> str | None:
    """What the guard cannot see on this version of torch."""
    if HAS_GET_KERNEL:
        return None
    return (
        "before torch 2.9 the legacy vmap is seen only through its warnings: the guard cannot see "
        "the device, batch size, time or forward line of its fallbacks, nor those whose warning a test hides;"
        " it also misses the loop in randperm"
    )


def _qualified(namespace: str, name: str) -> str:
    return name if "::" in name else f"{namespace}::{name}"
