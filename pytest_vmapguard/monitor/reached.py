"""Noting which lines have run a vmap, and which custom ops have run under one."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from traceback import walk_stack
from typing import Any

import torch
import torch._guards

from pytest_vmapguard.dispatch import arguments, legacy, op_calls, ops
from pytest_vmapguard.dispatch.patching import around_each_vmap, patch
from pytest_vmapguard.dispatch.transforms import batching_levels

Line = tuple[str, int]

# What `vmap(f)` returns may be called far from that line, and torch does not note where it was made.
_MAKERS = {
    "torch": ("vmap",),
    "torch.func": ("vmap", "jacrev", "jacfwd", "hessian"),
    "torch._functorch.deprecated": ("vmap", "jacrev", "jacfwd", "hessian"),
    "torch._vmap_internals": ("vmap", "_vmap"),
    "pytest_vmapguard.batching": ("vmap",),
}


class Reached:
    def __init__(self) -> None:
        self.lines: set[Line] = set()
        """Every line on the stack when a vmap ran, or when a transform was made that later ran."""
        self.ops: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for is_legacy in (False, True):
                around_each_vmap(undo, lambda _: self.lines.update(_stack()), legacy=is_legacy)
            noting = functools.cache(self._noting)  # So `torch.vmap` still is `torch.func.vmap`.
            for module, names in {import_module(name): names for name, names in _MAKERS.items()}.items():
                for name in names:
                    patch(undo, module, name, noting(getattr(module, name)))
            undo.enter_context(op_calls.observing(self._observe, also_in_traces=True))
            yield

    def _noting(self, make: Callable[..., Any]) -> Callable[..., Any]:
        made_at: list[tuple[Line, ...]] = []
        numbers: dict[tuple[Line, ...], int] = {}

        @_run_while_tracing
        def number_of_this_place() -> int:
            lines = tuple(_stack())
            if lines not in numbers:
                numbers[lines] = len(made_at)
                made_at.append(lines)
            return numbers[lines]

        @_run_while_tracing
        def note(number: int) -> bool:
            self.lines.update(made_at[number])
            return True

        def making(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            transformed, number = make(*args, **kwargs), number_of_this_place()

            @functools.wraps(transformed)
            def running(*args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                note(number)
                return transformed(*args, **kwargs)

            return running

        making.__doc__, making.__name__ = make.__doc__, make.__name__
        return making

    def _observe(self, op: op_calls.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = arguments.tensors_in(args, kwargs)
        if any(batching_levels(each) or legacy.is_batched(each) for each in tensors):
            self.ops.add(str(ops.name_of(op)))


def _run_while_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo. The graph stays as it is."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _stack() -> Iterable[Line]:
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe(1))]
    if torch._guards.TracingContext.try_get() is not None:
        lines += [(each.filename, each.lineno or 0) for each in torch._guards.TracingContext.extract_stack()]
    return lines
