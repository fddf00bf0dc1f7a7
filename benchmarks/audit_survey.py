"""Runs `check_op` on the aten overloads that torch's own operator samples reach.

    python benchmarks/audit_survey.py [--only PATTERN] [--samples N] [--json FILE]

Prints how far the pointwise test agrees with torch's tags, and every error, with whether a check that
shares no code with the audit confirms it. Needs expecttest and numpy.
"""

import argparse
import fnmatch
import json
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
from audit_confirm import confirms
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_vmapguard import check_op

SAMPLES_READ = 30
MOST_ELEMENTS = 1000


class Recorder(TorchDispatchMode):
    """Keeps, for each overload, the first call of each combination of ranks."""

    def __init__(self):
        super().__init__()
        self.calls = defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        dense = all(t.layout == torch.strided and 0 < t.numel() <= MOST_ELEMENTS for t in tensors)
        call = None
        if op.namespace == "aten" and dense and any(t.numel() > 1 for t in tensors):
            call = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs))
        result = op(*args, **kwargs)
        if call:
            self.calls[op].setdefault(tuple(t.ndim for t in tensors), call)
        return result


def recorded_calls():
    recorder = Recorder()
    for info in op_db:
        dtypes = info.supported_dtypes("cpu")
        dtype = next((each for each in (torch.float32, torch.int64, torch.complex64) if each in dtypes), None)
        if dtype is None:
            continue
        for _, sample in zip(range(SAMPLES_READ), info.sample_inputs("cpu", dtype), strict=False):
            for variant in filter(None, (info.op, info.inplace_variant)):
                first = tree_map_only(torch.Tensor, torch.clone, sample.input)
                try:
                    with recorder:
                        variant(first, *sample.args, **sample.kwargs)
                except Exception:
                    continue  # Not every sample suits the in-place variant.
    return recorder.calls


def differentiable(op, args, kwargs):
    """The arguments, with requires_grad on each tensor that torch has a derivative for."""
    args = list(args)
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and (arg.is_floating_point() or arg.is_complex()):
            trial = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            trial[index] = arg.clone().requires_grad_().clone()
            try:
                outputs = tree_leaves(op(*trial, **tree_map_only(torch.Tensor, torch.clone, kwargs)))
            except RuntimeError:
                continue
            arg.requires_grad_(any(getattr(output, "requires_grad", False) for output in outputs))
    return tuple(args)


def survey(op, calls):
    row = {"op": op.name(), "tagged": torch.Tag.pointwise in op.tags, "errors": {}, "undecided": []}
    verdicts = set()
    for args, kwargs in calls:
        args = differentiable(op, args, kwargs)
        report = check_op(op, args, kwargs, raise_exception=False, skip=["device"])
        found = {finding.check for finding in report}
        if "wrong-tag" in found or "missing-tag" in report.passed:
            verdicts.add(False)
        elif "missing-tag" in found or "wrong-tag" in report.passed:
            verdicts.add(True)
        for error in report.errors:
            if error.check not in row["errors"]:
                confirmed = confirms(error, op, args, kwargs)
                row["errors"][error.check] = {"message": error.message, "confirmed": confirmed}
        row["undecided"] += [str(each) for each in report.undecided]
    # One counter-example outweighs any number of samples without one.
    row["pointwise"] = min(verdicts, default=None)
    return row


def summarise(rows):
    decided = [row for row in rows if row["pointwise"] is not None]
    agreed = sum(row["pointwise"] == row["tagged"] for row in decided)
    print(f"torch {torch.__version__}: {len(rows)} overloads, {len(decided)} decided on the tag")
    print(f"agreement with torch's tags: {agreed} ({agreed / max(len(decided), 1):.1%})")
    for title, tagged in (("tagged, with a counter-example", True), ("pointwise, untagged", False)):
        names = [row["op"][6:] for row in decided if row["tagged"] == tagged != row["pointwise"]]
        print(f"{title} ({len(names)}): {' '.join(names)}")
    errors = [(check, row["op"], error) for row in rows for check, error in row["errors"].items()]
    for check, count in sorted(Counter(check for check, _, _ in errors).items()):
        confirmed = sum(error["confirmed"] for each, _, error in errors if each == check)
        print(f"{check}: {count} errors, {confirmed} confirmed")
    for check, name, error in sorted(errors, key=lambda each: each[:2]):
        if check != "batching-rule" or not error["confirmed"]:
            print(f"\n{name} [{check}] {'confirmed' if error['confirmed'] else 'NOT CONFIRMED'}")
            print(error["message"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'aten::add*'")
    parser.add_argument("--samples", type=int, default=2, help="calls to audit for each overload")
    parser.add_argument("--json", type=Path, help="write every row to this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for op, calls in sorted(recorded_calls().items(), key=lambda item: item[0].name()):
        if any(fnmatch.fnmatchcase(op.name(), pattern) for pattern in options.only):
            # The highest ranks leave an op that is not pointwise the least room to look so.
            chosen = [calls[ranks] for ranks in sorted(calls, key=sum, reverse=True)[: options.samples]]
            started = time.process_time()
            rows.append(survey(op, chosen) | {"seconds": (time.process_time() - started) / len(chosen)})
    summarise(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
