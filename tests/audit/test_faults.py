"""Each planted fault gives its own finding, and no other."""

import pytest
import torch

from pytest_vmapguard import check_vmap
from tests.audit.common import (
    BINARY,
    INTEGERS,
    MATRIX,
    ROW,
    UNARY,
    aligned,
    audit,
    batch_first,
    by_loop,
    faults,
    in_place_dim,
    undecided,
    writing,
)

WRITES = "(Tensor(a!) x) -> ()"


@pytest.mark.parametrize(
    ("kernel", "schema", "key", "words"),
    [
        (lambda x: x.flip(0), UNARY, "CPU", "as a loop"),
        (lambda x: x.flip(0), UNARY, "CompositeImplicitAutograd", "as a loop"),
        (lambda x: [x * 2], "(Tensor x) -> Tensor[]", "CPU", "refuses"),
        (lambda x: x[x > 0], UNARY, "CPU", "vmap"),
        (writing(torch.Tensor.neg_), WRITES, "CPU", "refuses"),
    ],
)
def test_no_rule(define, kernel, schema, key, words):
    report = audit(define(kernel, schema=schema, key=key), MATRIX)
    assert [finding.check for finding in report] == ["batching-rule"]
    assert words in report[0].message
    assert "vmap-values" in undecided(report)


def first_for_all(op, dims, x):
    x = x.movedim(dims[0], 0)
    return op(x[0]).expand(len(x), *op(x[0]).shape), 0


def by_size(op, dims, x):
    return op(x.movedim(list(x.shape).index(x.shape[dims[0]]), 0)), 0


def not_nestable(op, dims, x):
    return op(torch.empty(x.shape).copy_(x).movedim(dims[0], 0)), 0


WRONG_RULES = {
    "dim left in place": in_place_dim,
    "wrong out dim": lambda op, dims, x: (op(x.movedim(dims[0], 0)), dims[0]),
    "transposed, not moved": lambda op, dims, x: (op(x.transpose(dims[0], 0)), 0),
    "first sample for all": first_for_all,
    "samples reversed": lambda op, dims, x: (op(x.movedim(dims[0], 0)).flip(0), 0),
    "squeezes": lambda op, dims, x: (op(x.movedim(dims[0], 0)).squeeze(), 0),
    "finds the batch by its size": by_size,
    "views": lambda op, dims, x: (op(x.movedim(dims[0], 0).view(-1, 4)).view(-1, 3, 4), 0),
    "other dtype": lambda op, dims, x: (op(x.movedim(dims[0], 0)).double(), 0),
    "a little off": lambda op, dims, x: (op(x.movedim(dims[0], 0)) * 1.001, 0),
    "not nestable": not_nestable,
}


@pytest.mark.parametrize("case", WRONG_RULES)
def test_wrong_rule(define, case):
    assert faults(define(lambda x: x.cumsum(-1), WRONG_RULES[case], schema=UNARY), MATRIX) == {"vmap-values"}


@pytest.mark.parametrize("sample", [torch.ones(3, 4), INTEGERS, MATRIX > 0, MATRIX.bfloat16(), MATRIX * 1e-9])
def test_mixed_up_samples_show_in_any_dtype(define, sample):
    assert faults(define(lambda x: x.flip(-1), first_for_all, schema=UNARY), sample) == {"vmap-values"}


def test_ranks_and_promotion(define):
    assert faults(define(torch.mul, batch_first, schema=BINARY, pointwise=True), MATRIX, ROW) == {
        "vmap-values"
    }
    op = define(torch.mul, aligned, schema=BINARY, pointwise=True)
    assert faults(op, MATRIX, ROW) == set()
    (finding,) = audit(op, MATRIX, torch.tensor(2.0, dtype=torch.float64))
    assert "in_dims=(None, 0)" in finding.message
    assert "float64[5, 3, 4], not float32[5, 3, 4]" in finding.message


def test_rule_that_writes_to_a_copy(define):
    op = define(writing(torch.Tensor.neg_), lambda op, dims, x: (op(x.clone()), None), schema=WRITES)
    (finding,) = audit(op, MATRIX)
    assert finding.check == "vmap-values"
    assert "x after the call" in finding.message


NOT_POINTWISE = {
    "mean": (lambda x: x - x.mean(), MATRIX),
    "mean of a constant sample": (lambda x: x - x.mean(), torch.ones(3, 4)),
    "mean of one element": (lambda x: x + x.mean(), torch.tensor(2.0)),
    "sum of a 0-dim sample": (lambda x: x.sum(), torch.tensor(2.0)),
    "one column": (lambda x: x.cumsum(-1), MATRIX[:, :1]),
    "running maximum of rising values": (lambda x: x.cummax(-1).values, MATRIX.sort().values),
    "transpose of a symmetric sample": (lambda x: x.mT.clone(), MATRIX @ MATRIX.T),
    "length": (lambda x: x / x.numel(), MATRIX),
    "rank": (lambda x: x + x.ndim, MATRIX),
    "branch on the whole": (lambda x: x * 2 if x.max() > 0 else x * 3, MATRIX),
    "faint leak": (lambda x: x + 1e-3 * x.roll(1), MATRIX),
    "past a block": (lambda x: x * (torch.arange(x.numel()).view(x.shape) < 1024), MATRIX),
    "integer rank": (lambda x: x.argsort(-1), INTEGERS),
    "bool": (lambda x: x ^ x.all(), MATRIX > 0),
    "nan filled by the mean": (
        lambda x: x.where(~x.isnan(), x.nanmean()),
        MATRIX.where(MATRIX > 0, torch.nan),
    ),
    "shape": (lambda x: x.sum(-1), MATRIX),
}


@pytest.mark.parametrize("case", NOT_POINTWISE)
def test_wrong_tag(define, case):
    kernel, sample = NOT_POINTWISE[case]
    assert faults(define(kernel, by_loop, schema=UNARY, pointwise=True), sample) == {"wrong-tag"}


def test_wrong_tag_on_a_weight_for_each_row(define):
    op = define(lambda x, y: x * y.view(3, 1), by_loop, schema=BINARY, pointwise=True)
    assert faults(op, MATRIX[:, :3], ROW[:3]) == {"wrong-tag"}


def test_tag_is_undecided_where_the_sample_shows_nothing(define):
    assert (
        "same everywhere"
        in undecided(audit(define(lambda x: x > 99, by_loop, schema=UNARY), MATRIX))["missing-tag"]
    )
    assert "copies" in undecided(audit(torch.ops.aten.roll.default, MATRIX, [0], [0]))["missing-tag"]


def dense_strides(x):
    return torch.empty(x.shape).stride()


BAD_READERS = {
    "ignores strides": lambda x: x.as_strided(x.shape, dense_strides(x)) * 2,
    "ignores the offset": lambda x: x.as_strided(x.shape, x.stride(), 0) * 2,
    "takes a stride of 0 for 1": lambda x: x.as_strided(x.shape, [s or 1 for s in x.stride()]) * 2,
    "needs a flat view": lambda x: (x.view(-1) * 2).view(x.shape),
    "fills a copy of its output": lambda x: (
        out := torch.zeros_like(x),
        out.reshape(-1).copy_(x.reshape(-1) * 2),
    )[0],
}


@pytest.mark.parametrize("rule", [in_place_dim, batch_first])
@pytest.mark.parametrize("case", BAD_READERS)
def test_layout(define, case, rule):
    assert faults(define(BAD_READERS[case], rule, schema=UNARY, pointwise=True), MATRIX) == {"layout"}


def test_layout_fault_does_not_hide_a_wrong_rule(define):
    op = define(BAD_READERS["ignores strides"], first_for_all, schema=UNARY, pointwise=True)
    assert faults(op, MATRIX) == {"layout", "vmap-values"}


def test_misread_input_of_a_mutating_op_is_layout(define):
    kernel = writing(lambda x, out: out.copy_(x.as_strided(x.shape, x.stride(), 0)))
    op = define(kernel, by_loop, schema="(Tensor x, Tensor(a!) out) -> ()")
    assert faults(op, MATRIX, torch.zeros(3, 4)) == {"layout"}


BAD_WRITERS = {
    "contiguous": lambda x: x.contiguous().add_(1),
    "reshape": lambda x: x.reshape(-1).add_(1),
    "ignores strides": lambda x: x.as_strided(x.shape, dense_strides(x)).add_(1),
    "ignores the offset": lambda x: x.as_strided(x.shape, x.stride(), 0).add_(1),
    "another dtype": lambda x: x.double().add_(1),
    "rebinds": lambda x: x + 1,
}


@pytest.mark.parametrize("case", BAD_WRITERS)
def test_lost_write(define, case):
    assert faults(define(writing(BAD_WRITERS[case]), batch_first, schema=WRITES), MATRIX) == {"mutation"}


def test_conditional_write_is_undecided(define):
    report = audit(define(writing(lambda x: x.clamp_(-9, 9)), batch_first, schema=WRITES), MATRIX)
    assert not report
    assert "no sample changes it" in undecided(report)["mutation"]


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda x, y: x.mul_(2) + y, "x"),
        (lambda x, y: x + y.neg_(), "y"),
        (lambda x, y: (x * 2 if x.is_contiguous() or 0 in x.stride() else x.mul_(2)) + y, "x"),
    ],
)
def test_undeclared_write(define, kernel, name):
    (finding,) = audit(define(kernel, by_loop, schema=BINARY, pointwise=True), MATRIX, ROW)
    assert finding.check == "mutation"
    assert f"writes to {name}, which its schema does not declare" in finding.message


def test_rule_that_overwrites_its_input(define):
    op = define(
        lambda x: x.cumsum(-1), lambda op, dims, x: (x.movedim(dims[0], 0).cumsum_(-1), 0), schema=UNARY
    )
    (finding,) = audit(op, MATRIX)
    assert finding.check == "vmap-values"
    assert "it writes to x" in finding.message
    with pytest.raises(AssertionError, match="it writes to"):
        check_vmap(op, (MATRIX,), in_dims=(0,))
