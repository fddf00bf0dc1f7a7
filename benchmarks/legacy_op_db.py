"""Run torch's operator samples under the legacy vmap, with and without its repair, and compare.

    python benchmarks/legacy_op_db.py [--samples 3] [--match REGEX] [--device cuda]

Each sample is mapped over its first argument, and its Jacobian is taken with `vectorize=True` in both modes.
Exits with 1 if the repair changes a result, or whether a call raises.
"""

import argparse
import itertools
import re
import sys
import warnings
from collections import Counter
from contextlib import nullcontext

import torch
from torch.autograd.functional import jacobian
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_vmapguard.batching import repaired
from pytest_vmapguard.dispatch import legacy
from pytest_vmapguard.guarding import capture

# Their results are unwritten memory, or depend on where a sample lies in memory.
WITHOUT_ONE_RESULT = re.compile("empty|as_strided|resize")
MOST_ELEMENTS = 400


def calls(info, sample):
    def function(first):
        # Copies, since some ops write to their running statistics.
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
        outputs = tree_leaves(info.op(first, *args, **kwargs))
        return tuple(each for each in outputs if isinstance(each, torch.Tensor))

    def inexact(first):
        return tuple(each for each in function(first) if each.is_floating_point())

    x = sample.input
    yield "vmap", lambda: legacy.vmap(function)(torch.stack([x, x.flip(list(range(x.dim()))), x]))
    if x.is_floating_point() and info.supports_autograd:
        yield "reverse", lambda: jacobian(inexact, x, vectorize=True)
        yield "forward", lambda: jacobian(inexact, x, vectorize=True, strategy="forward-mode")


def outcome(call):
    torch.manual_seed(0)
    with capture() as seen:
        try:
            return tree_leaves(call()), len(seen.fallbacks)
        except Exception as error:
            return error, 0


def difference(got, wanted):
    if isinstance(got, Exception) or isinstance(wanted, Exception):
        is_alike = isinstance(got, Exception) and isinstance(wanted, Exception)
        return None if is_alike else f"{str(got)[:100]!r}, not {str(wanted)[:100]!r}"
    try:
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-6, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=3, help="for each op and dtype")
    parser.add_argument("--match", type=re.compile, default="")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    planned = []
    for info, dtype in itertools.product(op_db, (torch.float64, torch.int64)):
        is_wanted = options.match.search(info.name) and not WITHOUT_ONE_RESULT.search(info.name)
        if is_wanted and info.supports_dtype(dtype, options.device):
            samples = [
                each
                for each in info.sample_inputs(options.device, dtype)
                if isinstance(each.input, torch.Tensor)
                and each.input.layout == torch.strided
                and each.input.numel() <= MOST_ELEMENTS
            ]
            for sample in samples[:: max(1, len(samples) // options.samples)][: options.samples]:
                planned += [(info, sample, kind, call) for kind, call in calls(info, sample)]
    results = []
    for repairs in (nullcontext(), repaired()):
        with repairs, capture():
            # Every other call runs twice, since the repair has a shortcut for one that it has seen.
            results.append(
                [[outcome(call) for _ in range(1 + at % 2)][-1] for at, (*_, call) in enumerate(planned)]
            )
    tally = Counter()
    for (info, sample, kind, _), (wanted, loops), (got, left) in zip(planned, *results, strict=True):
        tally["calls that torch runs"] += not isinstance(wanted, Exception)
        tally["with a loop"] += bool(loops)
        tally["with a loop after the repair"] += bool(left)
        if words := difference(got, wanted):
            tally["changed"] += 1
            print(f"{info.full_name}, {kind}: {words}\n    {sample.summary()[:250]}")
    print(f"torch {torch.__version__}: " + ", ".join(f"{name}: {count}" for name, count in tally.items()))
    return bool(tally["changed"])


if __name__ == "__main__":
    sys.exit(main())
