"""What recording costs under vmap, whether it changes results, and how much of a known list it holds.

python benchmarks/recording.py                    CPU time with and without recording
python benchmarks/recording.py RECORD TRUTH.tsv   the share of `file, function, parameter` lines recorded
"""

import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jacrev, vmap

from pytest_vmapguard.common.record_file import load_record
from pytest_vmapguard.monitor.entered_functions import EntryRecorder

ROUNDS = 15
SECONDS = 0.03


def hat(w: Tensor) -> Tensor:
    zero = torch.zeros_like(w[0])
    return torch.stack([zero, -w[2], w[1], w[2], zero, -w[0], -w[1], w[0], zero]).view(3, 3)


def rotation(w: Tensor) -> Tensor:
    angle, k = w.norm(), hat(w)
    return torch.eye(3) + angle.sin() / angle * k + (1 - angle.cos()) / angle**2 * k @ k


def step(x: Tensor) -> Tensor:
    return x * 0.5


def thousand_steps(x: Tensor) -> Tensor:
    for _ in range(1000):
        x = step(x)
    return x


def workloads() -> Iterator[tuple[str, Callable[[], Tensor]]]:
    torch.manual_seed(0)
    points, tokens = torch.randn(8, 3), torch.randn(8, 1, 6, 16)
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Tensor) -> Tensor:
        output: Tensor = functional_call(model, weights, (x,))
        return output.square().mean()

    yield "one op on 24 numbers", lambda: vmap(step)(points)
    yield "1,000 calls of that op", lambda: vmap(thousand_steps)(points)
    yield "Jacobians of a rotation", lambda: vmap(jacrev(rotation))(points)
    yield "per-sample gradients", lambda: vmap(grad(loss), (None, 0))(weights, tokens)["linear1.weight"]


def seconds_per_call(work: Callable[[], Tensor]) -> float:
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < SECONDS:
        work()
        calls += 1
    return spent / calls


def cost() -> int:
    torch.set_num_threads(1)
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}; least CPU time of {ROUNDS} rounds")
    has_failed = False
    for name, work in workloads():
        expected, plain, recorded = work(), [], []
        recorder = EntryRecorder(Path(__file__).parent)
        for _ in range(ROUNDS):
            plain.append(seconds_per_call(work))
            with recorder.watching():
                recorded.append(seconds_per_call(work))
                result = work()
        ratio, is_same = min(recorded) / min(plain), torch.equal(result, expected)
        has_failed |= ratio > 2 or not is_same or not recorder.entries()
        print(f"{name:26} {min(plain) * 1e6:7.0f} us {min(recorded) * 1e6:7.0f} us {ratio:5.2f}x {is_same=}")
    return int(has_failed)


def share(record: Path, truth: Path) -> int:
    def numbered(name: str) -> str:
        return re.sub(r" \((\d+) of \d+\)", lambda match: "" if match[1] == "1" else f"#{match[1]}", name)

    held = {(e.file, numbered(e.function), place) for e in load_record(record) for place, _ in e.batched}
    wanted = [tuple(line.split("\t")) for line in truth.read_text(encoding="utf-8").splitlines()[1:]]
    missed = [line for line in wanted if line not in held]
    for line in missed:
        print("missed:", *line)
    print(f"recorded {len(wanted) - len(missed)} of {len(wanted)}")
    return int(len(missed) > 0.05 * len(wanted))


if __name__ == "__main__":
    sys.exit(share(*map(Path, sys.argv[1:])) if sys.argv[1:] else cost())
