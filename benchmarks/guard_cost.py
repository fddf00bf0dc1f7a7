"""What the guard costs: once, on vmapped code that has rules, and on each fallback.

Guarded and unguarded rounds alternate in one process, and each figure is the median of their ratios.
"""

import statistics
import time
import warnings

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from pytest_vmapguard import guard
from pytest_vmapguard.monitor import install

ROUNDS = 25
SECONDS_PER_ROUND = 0.1


def workloads():
    rows, tiny = torch.randn(64, 32), torch.randn(4, 4)
    net = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    weights = {name: value.detach() for name, value in net.named_parameters()}
    per_sample = vmap(grad(lambda w, row: functional_call(net, w, (row,)).sum()), in_dims=(None, 0))
    sine, softmax, histogram = (
        vmap(torch.sin),
        vmap(lambda row: (row * 2).softmax(0).sum()),
        vmap(torch.histc),
    )
    return {
        "one op on 4 x 4 (has a rule)": lambda: sine(tiny),
        "three ops on 64 x 32 (have rules)": lambda: softmax(rows),
        "per-sample gradients of an MLP (have rules)": lambda: per_sample(weights, rows),
        "histc on 64 x 32 (falls back)": lambda: histogram(rows),
    }


def cpu_seconds(work, repeats=1):
    started = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - started) / repeats


def fastest(work, repeats):
    """Of ten short runs, since other processes only ever add time."""
    return min(cpu_seconds(work, max(1, repeats // 10)) for _ in range(10))


def first_legacy_vmap():
    with guard():
        torch._vmap_internals._vmap(torch.sin)(torch.ones(2))


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases = workloads()
    for work in cases.values():
        work()
    print(f"torch {torch.__version__}")
    print(f"once: {cpu_seconds(install.install_probes):.2f} s, with the self-check")
    print(f"once more, at the first legacy vmap: {cpu_seconds(first_legacy_vmap):.2f} s")
    repeats = {name: int(SECONDS_PER_ROUND / cpu_seconds(work, 20)) for name, work in cases.items()}
    rounds = {name: [] for name in cases}
    for _ in range(ROUNDS):
        install.remove_probes()
        plain = {name: fastest(work, repeats[name]) for name, work in cases.items()}
        with guard(allow="*"):
            for name, work in cases.items():
                rounds[name].append((plain[name], fastest(work, repeats[name])))
    for name, pairs in rounds.items():
        ratio = statistics.median(guarded / plain for plain, guarded in pairs)
        print(
            f"{name}: {statistics.median(plain for plain, _ in pairs) * 1e6:.0f} us, {ratio - 1:+.1%} guarded"
        )


if __name__ == "__main__":
    main()
