"""The loop over the samples, and telling the guard of it."""

import time
from collections.abc import Callable, Sequence
from traceback import walk_tb
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_vmapguard.batching.splitting import draws, hooks, running_stats
from pytest_vmapguard.common.ownership import users_file
from pytest_vmapguard.dispatch import arguments, levels
from pytest_vmapguard.monitor import callsite, scopes
from pytest_vmapguard.records import Fallback, Location

OP = "vmapguard::loop"
"""What the guard calls this fallback."""
# Modules that only pass a call on.
_PLUMBING = ("pytest_vmapguard.", "torch._", "torch.overrides", "torch.utils.", "contextlib")


class _Watcher(TorchFunctionMode):
    """Treats running statistics and `randomness="error"` as a batched run does."""

    wants_repairs = True

    def __init__(self, batches: Sequence[Tensor], randomness: str) -> None:
        super().__init__()
        self._own = {levels.storage_of(batch) for batch in batches}
        self._randomness = randomness
        self.has_statistics = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in running_stats.FUNCTIONS:
            statistics = running_stats.updated_by(func, args, kwargs)
            if any(levels.storage_of(each) not in self._own for each in statistics):
                self.has_statistics = True
                return running_stats.without_update(func, args, kwargs)
        return func(*args, **kwargs)

    def read(self, tensor: Tensor, is_condition: bool) -> Tensor | None:
        outer = hooks.listeners()[: hooks.listeners().index(self)]
        return outer[-1].read(tensor, is_condition) if outer else None

    def draw(self, op: Any, keys: Any, go_on: Callable[[], Any], args: Any) -> Any:
        if self._randomness == "error":
            raise RuntimeError(
                f'{draws.REFUSAL}. Pass randomness="different" or "same", or draw the numbers outside of vmap.'
            )
        return go_on()


def loop(
    func: Callable[[Sequence[Tensor]], Any],
    samples: Sequence[Sequence[Tensor]],
    randomness: str,
    has_statistics: bool,
) -> list[Any]:
    """Watching makes small ops several times slower, so only the first sample is watched without need."""
    watcher = _Watcher(samples[0], randomness)
    with hooks.listening(watcher), watcher:
        results = [func(samples[0])]
    if not (has_statistics or watcher.has_statistics):
        return results + [func(sample) for sample in samples[1:]]
    with watcher:
        return results + [func(sample) for sample in samples[1:]]


def report(why: BaseException, batches: Sequence[Tensor], count: int, started: float) -> None:
    """Tell the open guards of a loop over `count` samples that began at `started` and has just ended."""
    if not scopes.any_open():
        return
    seconds, caller = time.perf_counter() - started, callsite.CallStack().locate()
    inside, user = library_line(why), callsite.raised_at(why)
    file, line, function = user or caller.user or (None, None, None)
    reason = str(why).strip().partition("\n")[0]
    found = Fallback(
        OP,
        file,
        line,
        function,
        device=arguments.device_of(batches),
        batch_size=count,
        seconds=seconds,
        vmap_call=caller.user,
        inside=inside,
    )
    scopes.deliver(found, lambda: {"reason": reason})


def library_line(error: BaseException) -> Location | None:
    """The innermost line of a library that the error has passed through, if the user's line called that."""
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            code = frame.f_code
            return None if users_file(code.co_filename) else Location(code.co_filename, line, code.co_name)
    return None
