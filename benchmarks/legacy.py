"""Jacobians and Hessians with `vectorize=True`, with and without the repair of the legacy vmap.

Each figure is a ratio of the least CPU times in one process, on one thread.
"""

import time
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian

from pytest_vmapguard.batching import repaired

ROWS = (4, 32, 256)


def workloads(rows):
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 4), nn.Softplus())
    rotations, x = torch.randn(rows // 4, 4, 4), torch.randn(rows // 4, 4)
    return {
        "Jacobian of an MLP": partial(jacobian, net, x, vectorize=True),
        "Hessian of an MLP": partial(hessian, lambda x: net(x).square().sum(), x, vectorize=True),
        "Jacobian of a solve": partial(jacobian, partial(torch.linalg.solve, rotations), x, vectorize=True),
    }


def least_seconds(work):
    times, end = [], time.process_time() + 0.2
    while (started := time.process_time()) < end or len(times) < 5:
        work()
        times.append(time.process_time() - started)
    return min(times)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = {(name, rows): work for rows in ROWS for name, work in workloads(rows).items()}
    least = {}
    for is_repaired in (False, True) * 3:
        with repaired() if is_repaired else nullcontext():
            for key, work in cases.items():
                least[key, is_repaired] = min(
                    least_seconds(work), least.get((key, is_repaired), float("inf"))
                )
    print(f"torch {torch.__version__}\n")
    print(f"| times as fast, with rows | {' | '.join(map(str, ROWS))} |\n| --- |{' ---: |' * len(ROWS)}")
    for name in workloads(4):
        ratios = (least[(name, rows), False] / least[(name, rows), True] for rows in ROWS)
        print(f"| {name} | {' | '.join(f'{ratio:.2g}' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
