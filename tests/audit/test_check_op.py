"""What `check_op` takes, returns and leaves behind."""

import pickle
import random

import numpy
import pytest
import torch

from pytest_vmapguard import check_op, guard
from pytest_vmapguard.audit import AuditError
from pytest_vmapguard.errors import InputError
from tests.audit.common import MATRIX, ROW, UNARY, audit, by_loop, faults, in_place_dim, undecided


def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def test_every_spelling_of_an_op(define):
    op = define.custom(halve, in_place_dim)
    name = audit(op, ROW).subject
    packet = getattr(torch.ops.audited, name.partition("::")[2])
    for spelling in (op, packet, packet.default, name):
        assert [finding.check for finding in check_op(spelling, (ROW,))] == ["missing-tag"]


@pytest.mark.parametrize("op", [torch.ops.aten.sum, "aten::sum"], ids=["packet", "name"])
def test_overload_is_chosen_by_the_arguments(op):
    report = check_op(op, (MATRIX,), {"dim": [0]})
    assert (report.subject, report) == ("aten::sum.dim_IntList", [])


def test_error_raises_with_the_whole_report(define):
    with pytest.raises(
        AuditError, match=r"error \[batching-rule\].*\n.*remedy: .*register_pointwise"
    ) as raised:
        check_op(define(halve, pointwise=True), (ROW,))
    assert "undecided [vmap-values]" in str(raised.value)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_remedy_does_not_trust_the_tag(define):
    report = audit(define(lambda x: x.flip(0), schema=UNARY, pointwise=True), ROW)
    assert [finding.check for finding in report] == ["batching-rule", "wrong-tag"]
    assert "register_vmap" in report[0].remedy


def test_each_check_is_in_exactly_one_place(define):
    report = audit(define(halve), ROW, skip=["layout"])
    assert [finding.check for finding in report] == ["batching-rule", "missing-tag"]
    assert undecided(report)["layout"] == "skipped"
    assert undecided(report).keys() - {"device"} == {"vmap-values", "layout", "gradient"}
    assert set(report.passed) - {"device"} == {"mutation"}


@pytest.mark.parametrize("sample", [ROW, MATRIX.to_sparse()], ids=["refused", "sparse"])
def test_sample_that_cannot_be_run_passes_nothing(define, sample):
    op = define(torch.linalg.det, schema=UNARY)
    report = audit(op, sample)
    assert (report, report.passed, len(report.undecided)) == ([], (), 7)
    with pytest.raises(InputError, match=r"raises on the sample|sparse"):
        check_op(op, (sample,))


def test_nothing_is_left_behind(define):
    def noisy(x):
        return x.add_(torch.rand(()) + random.random() + numpy.random.rand()) * 2

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1:][1]

    sample = ROW.clone().requires_grad_()
    before = state()
    with guard() as outer:
        assert faults(define(noisy, schema=UNARY), sample) == {"batching-rule", "mutation"}
    assert state() == before
    assert (sample.tolist(), sample.grad, outer.fallbacks) == (ROW.tolist(), None, [])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_around_makes_no_difference(mode):
    sample = ROW.clone().requires_grad_()
    with mode():
        assert "gradient" in check_op(torch.ops.aten.sin.default, (sample,)).passed


def test_samples_reach_what_derived_ones_do_not(define):
    op = define(lambda x: x / x.abs().max().clamp(min=100), by_loop, schema=UNARY, pointwise=True)
    assert faults(op, ROW) == set()
    assert faults(op, ROW, samples=[(ROW * 100,)]) == {"wrong-tag"}


def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def test_rule_that_draws_once_for_the_whole_batch(define):
    def rule(op, dims, x):
        return x.movedim(dims[0], 0) + op(torch.zeros_like(x.select(dims[0], 0))), 0

    (finding,) = audit(define(jitter, rule), ROW)
    assert finding.check == "vmap-values"
    assert "all get the same output" in finding.message


def test_line_to_reproduce_allows_a_random_op_to_draw(define):
    (finding,) = audit(define(jitter, lambda op, dims, x: (op(x), 0)), ROW)
    assert "args, randomness='different', in_dims=(1,))" in finding.message


def test_tolerance(define):
    op = define(halve, lambda op, dims, x: (op(x) * 1.001, dims[0]), pointwise=True)
    assert (faults(op, ROW), faults(op, ROW, rtol=0.01)) == ({"vmap-values"}, set())


@pytest.mark.parametrize(
    ("op", "options", "words"),
    [
        (torch.sin, {}, "use check_vmap"),
        ("aten::sigmod", {}, "Did you mean 'aten::sigmoid'"),
        (torch.ops.aten.mm, {}, "no overload"),
        ("aten::sin", {"skip": ["gradients"]}, "Did you mean 'gradient'"),
        ("aten::sin", {"device": "gpu"}, "cannot be used"),
        ("aten::sin", {"device": "cpu"}, "cannot be the CPU"),
    ],
)
def test_bad_input(op, options, words):
    with pytest.raises(InputError, match=words):
        check_op(op, (ROW,), **options)
