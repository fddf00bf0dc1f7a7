"""A fix keeps values, dtypes, gradients and aliases, and removes its finding: on generated programs.

`VMAPGUARD_FIX_SEEDS=100` runs that many seeds in place of one.
"""

import os
import warnings
from itertools import product
from pathlib import Path
from random import Random

import pytest
import torch

from tests.lint.fixable_programs import KINDS, program
from vmapguard_lint.tables import op_groups

SEEDS = range(int(os.environ.get("VMAPGUARD_FIX_SEEDS", "1")))
COUNTS = {"VG201": 120, "VG101": 40, "VG104": 25}
DTYPES = [(torch.float32, torch.float32), (torch.float32, torch.float64), (torch.int32, torch.int64)]


def inputs(dtypes):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(4, *shape, generator=generator) * 2 for shape in [(3, 3), (3,)])
    x[0] = x[0].abs()
    # Exact in both precisions: torch's batching rules may round otherwise than its loop, and so break a tie.
    w = (w * 1024).round() / 1024
    return x.to(dtypes[0]), w.to(dtypes[1]), torch.arange(4)


def outcome(function, arguments):
    """The results, the arguments afterwards, which of them share memory, and the gradients."""
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in arguments]
    given = [each.clone() for each in leaves]
    returned = function(*given)
    results = [torch.as_tensor(each) for each in (returned if isinstance(returned, tuple) else [returned])]
    tracked = [each for each in results if each.requires_grad]
    wanted = [each for each in leaves if each.requires_grad]
    gradients = [None] * len(wanted)
    try:
        if tracked:
            loss = sum((index + 1) * each.sum() for index, each in enumerate(tracked))
            gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
        gradients = [torch.zeros_like(t) if g is None else g for t, g in zip(wanted, gradients, strict=True)]
    except RuntimeError:  # The program overwrites what its backward pass needs, or has no derivative.
        gradients = None
    memory = [each.untyped_storage().data_ptr() for each in (*results, *given)]
    values = [each.data for each in (*results, *given)]
    return {"values": values, "aliases": list(map(memory.index, memory)), "gradients": gradients}


def looped(function):
    def run(*batches):
        results = [function(*(batch[index].clone() for batch in batches)) for index in range(4)]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True)))
        return torch.stack(list(map(torch.as_tensor, results)))

    return run


def strict(function):
    def run(*batches):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")
            return function(*batches)

    return run


def assert_same(old, new, arguments, *, is_branch, is_batch):
    """False if the old code raises, and so promises nothing."""
    try:
        expected = outcome(old, arguments)
    except (RuntimeError, IndexError):
        return False
    found = outcome(new, arguments)
    count = -len(arguments) if is_batch else None  # The loop works on copies of its arguments.
    # `torch.where` makes a new tensor, of the dtype that fits all branches.
    close = {"equal_nan": True, "check_dtype": not is_branch, "rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(found["values"][:count], expected["values"][:count], **close)
    if expected["gradients"] is not None:
        assert found["gradients"] is not None
        torch.testing.assert_close(found["gradients"], expected["gradients"], **close)
    assert is_branch or is_batch or found["aliases"] == expected["aliases"]
    return True


def load(source):
    names = {}
    exec(source, names)
    return names


def compare(code, before, after, is_clean):
    """Whether the old program ran at all."""
    old, new, ran, is_branch = load(before), load(after), False, code == "VG101"
    for batch in map(inputs, DTYPES):
        for index in (0, 3):
            sample = [each[index] for each in batch]
            ran |= assert_same(old["f"], new["f"], sample, is_branch=is_branch, is_batch=False)
        if is_clean:
            # Only a fallback runs under vmap before it is fixed.
            reference = old["main"] if code == "VG201" else looped(old["f"])
            assert_same(reference, strict(new["main"]), batch, is_branch=is_branch, is_batch=True)
    return ran


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("code", KINDS)
def test_fixed_programs_do_what_they_did(workspace, code, seed):
    random = Random(f"{code} {seed}")
    programs = {f"p{number}.py": program(code, random) for number in range(COUNTS[code])}
    workspace.write(programs)
    left = workspace.json("--fix", "--unsafe-fixes", "--no-cache")
    assert not [finding for finding in left if finding["fix"] or finding["code"] == "VG001"]
    faulty = {Path(finding["filename"]).name for finding in left}
    compared = 0
    for name, before in programs.items():
        if (after := workspace.read(name)) != before:
            try:
                compared += compare(code, before, after, is_clean=name not in faulty)
            except Exception as error:
                sources = (source[source.index("def f(") :] for source in (before, after))
                raise AssertionError("\n".join([str(error), *sources])) from error
    assert compared >= len(programs) / 4


OTHERS = {
    "tril triu negative fix square": [""],
    "cumsum cumprod": ["0"],
    "polygamma": ["1"],
    "scatter": ["0, index, 2", "0, index, z", "0, index, 2, reduce='add'"],
    "index_copy": ["0, index[0], z"],
    "masked_fill": ["z > 1, 2"],
    "lerp": ["z, 0.5", "z, z"],
    "addcmul addcdiv addmm": ["z, z"],
    "addmv": ["z, z[0]"],
    "addr": ["z[0], z[1]"],
    "baddbmm": ["z[None], z[None]"],
}
ALL_DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", sorted(op_groups.HAVE_PLAIN_FORM))
def test_listed_op_computes_what_its_in_place_form_does(op):
    forms = next((forms for ops, forms in OTHERS.items() if op in ops.split()), ["2", "1.5", "True", "z"])
    whole = torch.tensor([[1.5, 0.0, 3.0], [2.0, 5.25, 1.0], [4.0, 1.0, 2.5]])
    start, ran = {"addmv": whole[0], "baddbmm": whole[None]}.get(op, whole), 0
    for form, dtype, other in product(forms, ALL_DTYPES, ALL_DTYPES):
        names = {"y": start.to(dtype), "z": (whole.t() + 1).to(other), "index": torch.tensor([[1, 0, 2]])}
        try:
            expected = eval(f"y.clone().{op}_({form})", names)
        except (RuntimeError, TypeError):
            continue
        found = eval(f"y.{op}({form})", names)
        if op in op_groups.KEEP_DTYPE or (op in op_groups.PROMOTE and "z" not in form):
            assert found.dtype == dtype, (form, dtype, other)
        torch.testing.assert_close(found.to(dtype), expected, equal_nan=True, msg=str((form, dtype, other)))
        ran += 1
    assert ran
