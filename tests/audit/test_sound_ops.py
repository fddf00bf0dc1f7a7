"""Sound ops of many shapes get no finding, and pass the checks that can run on them."""

import itertools
import random

import numpy
import pytest
import torch

from tests.audit.common import (
    BINARY,
    INTEGERS,
    MATRIX,
    ROW,
    UNARY,
    audit,
    batch_first,
    by_loop,
    in_place_dim,
    undecided,
    writing,
)

NAN = MATRIX.where(MATRIX.abs() > 0.5, torch.nan)
SPD = MATRIX @ MATRIX.T + torch.eye(3)
INDICES = torch.tensor([2, 0, 2, 1, 1])
LEFTOVERS = itertools.count()

POINTWISE = {
    "half": (torch.tanh, UNARY, MATRIX.half()),
    "bfloat16": (lambda x: x.exp() - 1 - x, UNARY, MATRIX.bfloat16()),
    "complex": (torch.sin, UNARY, torch.complex(MATRIX, MATRIX.flip(0))),
    "bool": (torch.logical_xor, BINARY, MATRIX > 0, ROW > 1),
    "bytes": (lambda x: x * 37 + 1, UNARY, INTEGERS.byte()),
    "nan": (lambda x: x * 2, UNARY, NAN),
    "nan test": (torch.isnan, UNARY, NAN),
    "infinite": (torch.reciprocal, UNARY, INTEGERS.float()),
    "jump at the sample": (torch.floor, UNARY, INTEGERS.float()),
    "narrow domain": (torch.acosh, UNARY, torch.tensor(1.01)),
    "0-dim": (torch.cos, UNARY, torch.tensor(0.3)),
    "one element": (torch.mul, BINARY, torch.tensor([0.3]), torch.tensor([[2.0]])),
    "constant": (torch.exp, UNARY, torch.zeros(2, 2)),
    "promotion": (torch.mul, BINARY, MATRIX, torch.tensor(2.5, dtype=torch.float64)),
    "two outputs": (lambda x: (x.sin(), x > 0), "(Tensor x) -> (Tensor, Tensor)", MATRIX),
    "no optional": (lambda x, b: x + 1, "(Tensor x, Tensor? b) -> Tensor", MATRIX, None),
    "list": (lambda xs: xs[0] * xs[1], "(Tensor[] xs) -> Tensor", [MATRIX, ROW]),
    "number": (torch.pow, "(Tensor x, int n) -> Tensor", MATRIX, 3),
    "numpy": (lambda x: torch.as_tensor(numpy.tanh(x.numpy())), UNARY, MATRIX),
    "cancellation": (lambda x: x.sin() ** 2 + x.cos() ** 2 - 1 + x * 1e-7, UNARY, MATRIX),
}
OTHERS = {
    "sum that cancels": (lambda x: (x - x.mean()).sum(), UNARY, MATRIX),
    "half matmul": (torch.matmul, BINARY, MATRIX.half(), ROW.half()),
    "cholesky": (torch.linalg.cholesky, UNARY, SPD),
    "near singular": (torch.linalg.inv, UNARY, MATRIX.T @ MATRIX + 1e-3 * torch.eye(4)),
    "look-up": (lambda x, y: x[y], BINARY, MATRIX, INDICES),
    "buckets": (torch.bucketize, BINARY, MATRIX, ROW.sort().values),
    "ties": (lambda x: x.topk(2), "(Tensor x) -> (Tensor, Tensor)", MATRIX.round()),
    "list out": (lambda x: [x * 2, x + 1], "(Tensor x) -> Tensor[]", MATRIX),
    "in place": (writing(torch.Tensor.mul_), "(Tensor(a!) x, Tensor y) -> ()", MATRIX, ROW),
    "out": (writing(lambda x, y: y.copy_(x * 2)), "(Tensor x, Tensor(a!) y) -> ()", MATRIX, MATRIX * 0),
}


@pytest.mark.parametrize("case", POINTWISE)
def test_pointwise_op_passes_with_the_tag_and_is_advised_without(define, case):
    kernel, schema, *args = POINTWISE[case]
    report = audit(define(kernel, by_loop, schema=schema, pointwise=True), *args)
    assert not report, report
    assert report.passed[:5] == ("batching-rule", "vmap-values", "wrong-tag", "layout", "mutation")
    untagged = audit(
        define(kernel, schema=schema), *args, skip=("batching-rule", "vmap-values", "layout", "mutation")
    )
    assert [(finding.check, finding.severity) for finding in untagged] == [("missing-tag", "advice")]


@pytest.mark.parametrize("case", OTHERS)
def test_other_op_passes(define, case):
    kernel, schema, *args = OTHERS[case]
    report = audit(define(kernel, by_loop, schema=schema), *args)
    assert not report, report
    assert report.passed[:5] == ("batching-rule", "vmap-values", "missing-tag", "layout", "mutation")


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn], ids=str)
def test_dtype_with_few_kernels(define, dtype):
    sample = INTEGERS.to(dtype)
    try:
        sample[INDICES]
    except RuntimeError:
        pytest.skip("this torch cannot index tensors of the dtype")
    report = audit(define(lambda x: x.float().cumsum(-1), batch_first, schema=UNARY), sample)
    assert {"vmap-values", "layout", "mutation"} <= set(report.passed)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_half(define):
    op = define(lambda x: x.cfloat().cumsum(-1), batch_first, schema=UNARY)
    assert "vmap-values" in audit(op, MATRIX.chalf()).passed


@pytest.mark.parametrize(
    "kernel",
    [lambda x: x > x.mean(-1, keepdim=True), lambda x: (x - x.mean(-1, keepdim=True)).sum(-1)],
    ids=["ties", "cancellation"],
)
def test_rounding_in_long_rows(define, kernel):
    op = define(kernel, batch_first, schema=UNARY)
    for seed in range(4):
        report = audit(op, torch.randn(3, 300, generator=torch.Generator().manual_seed(seed)) + 100)
        assert not report, report


def uninitialized(like):
    """Stands for `empty_like`, whose values may repeat by chance."""
    return torch.full_like(like, next(LEFTOVERS))


def unpermute(x, order):
    return uninitialized(x).scatter_(-1, order, x)


def softmax_by_segment(x, offsets):
    out = uninitialized(x)
    for start, end in itertools.pairwise(offsets):
        out[start:end] = x[start:end].softmax(0)
    return out


@pytest.mark.parametrize(
    ("kernel", "values", "indices"),
    [
        (unpermute, ROW, ROW.argsort()),
        (unpermute, MATRIX, MATRIX.argsort()),
        (softmax_by_segment, MATRIX, torch.tensor([0, 1, 3])),
        (softmax_by_segment, MATRIX, torch.arange(4)),
    ],
    ids=["permutation", "permutations", "offsets", "unit offsets"],
)
def test_kernel_that_trusts_its_indices(define, kernel, values, indices):
    report = audit(define(kernel, by_loop, schema=BINARY), values, indices)
    assert not report, report
    assert {"vmap-values", "layout"} <= set(report.passed)


def test_kernel_that_refuses_values_outside_its_domain(define):
    def entropy(p):
        assert torch.allclose(p.sum(-1), torch.ones(()))
        return -(p * p.log()).sum(-1)

    report = audit(define(entropy, by_loop, schema=UNARY), MATRIX.softmax(-1))
    assert not report, report
    assert "vmap-values" in report.passed


@pytest.mark.parametrize("noise", [torch.rand_like, lambda x: random.random()], ids=["torch", "python"])
def test_random_op_is_undecided(define, noise):
    report = audit(define(lambda x: x + noise(x), in_place_dim, schema=UNARY, pointwise=True), MATRIX)
    assert not report, report
    assert {"vmap-values", "wrong-tag", "layout"} <= undecided(report).keys()
    assert set(report.passed) == {"batching-rule", "mutation"}


def test_empty_sample_proves_nothing(define):
    report = audit(define(torch.sin, in_place_dim, schema=UNARY), torch.empty(0, 3))
    assert not report, report
    assert {"vmap-values", "missing-tag", "layout"} <= undecided(report).keys()


def test_keyword_arguments(define):
    op = define(
        lambda x, y, *, gain=1.0: x * y * gain,
        by_loop,
        schema="(Tensor x, Tensor y, *, float gain=1.) -> Tensor",
        pointwise=True,
    )
    report = audit(op, MATRIX, kwargs={"y": ROW, "gain": 2.0})
    assert not report, report
    assert "vmap-values" in report.passed
