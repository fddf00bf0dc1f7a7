"""Generates the catalog's table of operand limits for the installed torch, and keeps other versions.

Run it after generate_catalog.py, whose spellings it reads. It needs the same packages.
"""

import argparse
import itertools
import re
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import torch
from catalog_generator import limit_trials as trials
from catalog_generator.samples import Sample, Source, tensors_in
from catalog_generator.sources import sources_by_spelling
from generate_catalog import VERSION, diff, store, stored

from pytest_vmapguard import catalog
from pytest_vmapguard.catalog.operand_limits import OPERAND_LIMITS, OperandLimits

SAMPLES_PER_SOURCE = 12
MOST_ELEMENTS = 5000
# These check their input's rank. Some of torch's solvers do not, and then corrupt the heap.
RANKED = re.compile(r"torch\.nn\..*|torch(\.Tensor)?\.(b?mm|mv|tri[lu]|conv\w*d)")
# What torch documents for sparse operands. Other functions can crash the process with one.
SPARSE = re.compile(
    r"torch(\.Tensor|\.sparse|\.nn\.functional)?\.(__r?)?"
    r"([sbh]?mm|[hd]?spmm|addmm|sspaddmm|mv|addmv|matmul|linear|add|sub|mul|sum|t|to_dense)(__)?"
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", type=re.compile, default="", help="try only the spellings that match")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 with a diff if it differs"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    sources = sources_by_spelling()
    names = {*sources, *(f"torch.sparse.{name}" for name in torch.sparse.__all__), "torch.spmm", "torch.smm"}
    rows = {name: row for name, row in stored(OPERAND_LIMITS).items() if not options.match.search(name)}
    for name in sorted(filter(options.match.search, names)):
        if row := measure(name, sources.get(name, ())).encode():
            rows[name] = row
    print(f"torch {VERSION}: limits for {len(rows)} spellings")
    if options.check:
        differences = diff(OPERAND_LIMITS, rows)
        sys.stdout.writelines(differences)
        return int(bool(differences))
    store(OPERAND_LIMITS, rows)
    return 0


def measure(name: str, sources: Iterable[Source]) -> OperandLimits:
    torch.manual_seed(0)
    sparse = trials.sparse(name) if SPARSE.fullmatch(name) else {}
    spelling = catalog.load(VERSION).spelling(name)
    if spelling is None or name.startswith("torch.distributions"):
        return OperandLimits(sparse=sparse)
    is_ranked = bool(RANKED.fullmatch(name))
    wanted = SAMPLES_PER_SOURCE if is_ranked or trials.dim_candidates(name) else 2
    samples = [sample for source in sources for sample in usable(source, wanted)]
    return OperandLimits(
        dims=trials.dims(name, samples),
        ranks=trials.ranks(samples) if is_ranked else (),
        memory_formats=trials.memory_formats(samples),
        sparse=sparse,
        needs_grad_mode=spelling.differentiable and trials.needs_grad_mode(samples),
    )


def usable(source: Source, most: int) -> list[Sample]:
    """Samples that run, and start with small, dense tensors that are not empty."""
    found = []
    with suppress(Exception):  # Some of torch's sample generators fail part of the way.
        for sample in itertools.islice(source(), most):
            first = tensors_in(sample.operands.get(trials.FIRST))
            is_plain = all(t.layout is torch.strided and 0 < t.numel() <= MOST_ELEMENTS for t in first)
            if first and is_plain and trials.error_of(partial(trials.run, sample)) is None:
                found.append(sample)
    return found


if __name__ == "__main__":
    sys.exit(main())
