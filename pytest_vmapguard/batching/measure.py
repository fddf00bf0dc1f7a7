"""What a repair would gain: a recorded fallback, replayed with and without it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pytest_vmapguard.batching.repairs import needs_repair, repaired
from pytest_vmapguard.batching.replay_arguments import CannotReplay, is_tensor, one_sample
from pytest_vmapguard.batching.table import REPAIRS
from pytest_vmapguard.dispatch import batch_rules, ops
from pytest_vmapguard.records import Fallback

_SECONDS_PER_RUN = 0.025
_SECONDS_PER_SIDE = 0.06
_MAX_ELEMENTS = 1 << 22
_MAX_ROUNDS = 7
# The work of these grows with the square of one dim of an argument.
_PAIRWISE = {"attention": ("query", -2), "diagflat": ("self", -1)}


@dataclass(frozen=True)
class Measurement:
    """Either the seconds of one call each way, or a `problem`."""

    fallback_seconds: float | None = None
    repaired_seconds: float | None = None
    batch_size: int | None = None
    """The batch that was timed: smaller than the recorded one, if that would have taken too long."""
    problem: str | None = None


def measure(fallback: Fallback) -> Measurement:
    """Replay the op on made-up tensors of the recorded shapes. Takes up to about 0.3 s, and never raises."""
    try:
        _check_replayable(fallback)
        return batch_rules.without_warnings(lambda: _replay(fallback))
    except CannotReplay as error:
        return Measurement(problem=str(error))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:100]
        return Measurement(problem=f"the replay failed: {reason or type(error).__name__}")


def _check_replayable(fallback: Fallback) -> None:
    if fallback.op not in REPAIRS:
        raise CannotReplay("it has no repair")
    if fallback.legacy:
        raise CannotReplay("repairs do not reach the legacy vmap")
    if not fallback.batch_size or not any(_batched_names(fallback)):
        raise CannotReplay("its arguments were not recorded")
    if fallback.device not in (None, "cpu", "cuda"):
        raise CannotReplay(f"it ran on the device {fallback.device}")
    if not needs_repair(fallback.op):
        raise CannotReplay("it has a rule now, so its fallback cannot be timed")
    if _work_of_one_sample(fallback) > _MAX_ELEMENTS:
        raise CannotReplay("its tensors are too large to replay quickly")


def _batched_names(fallback: Fallback) -> list[str]:
    return [name for name, value in fallback.arguments.items() if is_tensor(value) and value["batched"]]


def _work_of_one_sample(fallback: Fallback) -> int:
    """A rough count of elements, to refuse what would take long before it has been tried."""
    shapes = {name: value["shape"] for name, value in fallback.arguments.items() if is_tensor(value)}
    counts = [math.prod(shape) for shape in shapes.values()]
    counts += [math.prod(shapes[name]) * 16 for name in _batched_names(fallback)]
    for word, (name, dim) in _PAIRWISE.items():
        if word in fallback.op and shapes.get(name):
            counts.append(math.prod(shapes[name]) * shapes[name][dim] // 16)
    if "num_weights" in fallback.arguments:
        counts.append(fallback.arguments["num_weights"] * shapes["grad"][-1])
    return int(max(counts))


def _replay(fallback: Fallback) -> Measurement:
    op, sample, names = ops.find(fallback.op), one_sample(fallback.arguments), _batched_names(fallback)
    if op is None:
        raise CannotReplay("this version of torch lacks it")
    mapped = torch.vmap(lambda *rows: op(**sample | dict(zip(names, rows, strict=True))))

    def run(size: int) -> float:
        # Anew each time, as the op may write to them.
        tensors = [sample[name].expand(size, *sample[name].shape).contiguous().clone() for name in names]
        started = _now(fallback.device)
        mapped(*tensors)
        return _now(fallback.device) - started

    largest = max(1, _MAX_ELEMENTS // max(1, *(sample[name].numel() for name in names)))
    size = _affordable_size(run, min(fallback.batch_size or 1, largest))
    slow = _best_of(lambda: run(size))
    with repaired(fallback.op), batch_rules.fallback_disabled():
        try:
            fast = _best_of(lambda: run(size))
        except RuntimeError as error:
            if "hit the vmap fallback" not in str(error):
                raise
            raise CannotReplay("its repair has to loop for these arguments") from None
    return Measurement(slow, fast, size)


def _affordable_size(run: Callable[[int], float], wanted: int) -> int:
    """Grow the batch while a run of the loop stays short."""
    size = 1
    seconds = _best_of(lambda: run(1), rounds=2)
    while size < wanted and seconds * 2 < _SECONDS_PER_RUN:
        size = min(wanted, size * 16, int(size * _SECONDS_PER_RUN / max(seconds, 1e-9)))
        seconds = run(size)
    return size


def _best_of(run: Callable[[], float], rounds: int = _MAX_ROUNDS) -> float:
    deadline = time.perf_counter() + _SECONDS_PER_SIDE
    times = [run()]
    while len(times) < rounds and time.perf_counter() + min(times) < deadline:
        times.append(run())
    return min(times)


def _now(device: str | None) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
