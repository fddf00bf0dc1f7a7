import random
import re

import pytest
import torch
from torch import nn

from pytest_vmapguard import check_vmap, guard
from pytest_vmapguard.audit import AuditError
from pytest_vmapguard.errors import InputError
from tests.audit.common import INTEGERS, MATRIX, ROW, UNARY, in_place_dim, undecided

EVERYTHING = ("batching-rule", "vmap-values", "gradient")


def failure(*args, **options):
    with pytest.raises(AuditError) as raised:
        check_vmap(*args, **options)
    (finding,) = raised.value.report
    return finding


SOUND = {
    "pytrees": (
        lambda d, t: {"sum": d["a"] + d["b"][0] * t[1], "k": t[0].sum()},
        {"a": MATRIX, "b": [ROW]},
        (ROW, 2),
    ),
    "plain values": (
        lambda x, dim, mode, none: x.softmax(dim) if mode == "soft" else x,
        MATRIX,
        0,
        "soft",
        None,
    ),
    "indices": (lambda x, i: x[i], MATRIX, torch.tensor([2, 0])),
    "0-dim": (torch.atan2, torch.tensor(0.5), torch.tensor(2.0)),
    "positive definite": (torch.linalg.cholesky, MATRIX @ MATRIX.T),
    "in place": (lambda x, y: x.add_(y).sum(), MATRIX, ROW),
    "half": (lambda x, y: (x @ y).tanh(), MATRIX.half(), ROW.half()),
    "complex": (lambda x: torch.fft.fft(x).abs(), MATRIX),
    "unused input": (lambda x, y: x * 2, MATRIX, ROW),
    "many tensors": (lambda *rows: torch.stack(rows).prod(0), *(ROW + n for n in range(12))),
    "module": (nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh()), MATRIX),
    "module on indices": (nn.Embedding(12, 2), INTEGERS),
    "module as an argument": (lambda net, x: net(x), nn.BatchNorm1d(4).eval(), MATRIX),
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_function(case):
    fn, *args = SOUND[case]
    assert check_vmap(fn, args).passed == EVERYTHING


def test_kwargs_and_shared_arguments_are_not_mapped():
    def masked(x, mask, *, scale):
        return x[mask] * scale.item()

    args, kwargs = (ROW, ROW > 1), {"scale": torch.tensor(2.0)}
    assert "in_dims=(None, 0)" in failure(masked, args, kwargs, gradients=False).message
    assert "vmap-values" in check_vmap(masked, args, kwargs, shared=["mask", "scale"], gradients=False).passed


def test_the_smallest_failing_in_dims_come_with_a_line_that_reproduces_them(define):
    total = define(lambda x: x.cumsum(-1), in_place_dim, schema=UNARY)

    def scaled_total(options, x):
        return total(x) * options["scale"]

    args = ({"scale": ROW, "name": "a"}, MATRIX)
    message = failure(scaled_total, args).message
    assert message.startswith("with in_dims=(None, 2) on options['scale']: float32[4], x: float32[3, 4, 5]")
    line = re.search(r"reproduce: (.*)", message)[1]
    with pytest.raises(AuditError, match=re.escape(message.splitlines()[1])):
        eval(line, {"check_vmap": check_vmap, "scaled_total": scaled_total, "args": args})
    assert check_vmap(scaled_total, args, in_dims=({"scale": -1, "name": None}, 0), gradients=False) == []


def test_nested_failure_is_reproduced():
    def into(x, y):
        return (x + 0).add_(y)

    assert "in_dims=(None, 0)" in failure(into, (ROW, ROW)).message
    assert "nested vmap" in failure(into, (ROW, ROW), in_dims=[(0, 0), (None, 0)]).message


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "control flow"),
        (lambda x: x + random.random(), "differs from the loop"),
        (lambda x: (x, 3), "output[1] is 3"),
        (lambda x: x + torch.rand(4), "randomness"),
        (lambda x: x[x > 0], "dynamic shape"),
        (nn.BatchNorm1d(4), "vmap raises"),
    ],
)
def test_function_that_vmap_cannot_run(fn, words):
    assert words in failure(fn, (MATRIX,)).message


class Total(torch.autograd.Function):
    forward = staticmethod(lambda x: x.cumsum(-1))
    setup_context = staticmethod(lambda ctx, inputs, output: None)


class TotalWithWrongRule(Total):
    vmap = staticmethod(lambda info, in_dims, x: (Total.forward(x), in_dims[0]))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (nn.Dropout(), "randomness="),
        (nn.BatchNorm1d(4), "eval mode"),
        (lambda x: x[x > 0], "torch.where"),
        (Total.apply, "generate_vmap_rule"),
        (TotalWithWrongRule.apply, "In the rule"),
    ],
)
def test_remedy_fits_the_cause(fn, words):
    assert words in failure(fn, (MATRIX,)).remedy


def test_error_names_the_line_that_raised():
    def fold(x):
        return x if x.sum() > 0 else -x

    line = fold.__code__.co_firstlineno + 1
    assert f"test_check_vmap.py:{line}: return x if" in failure(fold, (MATRIX,)).message


def test_line_to_reproduce_spells_the_function_and_the_tolerance():
    message = failure(TotalWithWrongRule.apply, (MATRIX,), rtol=0.01).message
    assert "check_vmap(TotalWithWrongRule.apply, args, rtol=0.01, in_dims=(2,))" in message


def test_function_without_results_does_not_pass():
    assert "returns nothing" in undecided(check_vmap(lambda x: None, (ROW,)))["vmap-values"]


def test_state_that_drifts_is_not_taken_for_rounding():
    calls = torch.zeros(())
    assert "differs from the loop" in failure(lambda x: x * calls.add_(1), (MATRIX,)).message


def test_random_function_is_compared_by_shape():
    report = check_vmap(nn.Dropout(), (MATRIX,), randomness="different")
    assert "random" in undecided(report)["vmap-values"]
    assert report.passed == ("batching-rule",)


def test_fallback_fails_here_and_not_in_the_guard_around(define):
    op = define(torch.sin, schema=UNARY)
    with guard() as outer:
        finding = failure(op, (MATRIX,))
        assert "vmap-values" in check_vmap(op, (MATRIX,), allow=[op], gradients=False).passed
    assert (finding.check, outer.fallbacks) == ("batching-rule", [])
    assert op.name() in finding.message


def with_backward(backward):
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    Double.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Double.apply


def test_backward_that_cannot_be_batched():
    fn = with_backward(lambda grad: grad * 2 if grad.abs().max() > 0 else grad)
    assert failure(fn, (MATRIX,)).check == "gradient"
    assert check_vmap(fn, (MATRIX,), gradients=False).passed == EVERYTHING[:2]


def test_backward_that_falls_back(define):
    op = define(lambda x: x * 2, schema=UNARY)
    assert op.name() in failure(with_backward(op), (MATRIX,)).message


def test_samples_for_a_narrow_domain():
    def lookup(code):
        return torch.tensor([1.0, 2.0]).gather(0, code.view(1))

    assert "samples=" in undecided(check_vmap(lookup, (torch.tensor(0),)))["vmap-values"]
    assert "vmap-values" in check_vmap(lookup, (torch.tensor(0),), samples=[(torch.tensor(1),)]).passed


def test_module_is_left_as_it_was():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = {name: value.clone() for name, value in net.state_dict().items()}
    failure(net, (MATRIX,))
    check_vmap(net.eval(), (MATRIX,))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in net.parameters())


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (MATRIX, {}, r"such as \(x,\)"),
        ((2.0,), {}, "no tensor to map"),
        ((MATRIX, MATRIX), {}, "raises on the sample"),
        ((MATRIX,), {"shared": ["y"]}, "no argument 'y'"),
        ((MATRIX,), {"in_dims": (0, 0)}, "structure of args"),
        ((MATRIX,), {"in_dims": 3}, "no dim 3"),
        ((MATRIX,), {"in_dims": (None,)}, "maps no tensor"),
        ((MATRIX,), {"samples": [(ROW,)]}, r"x is float32\[4\], but float32\[3, 4\]"),
        ((MATRIX,), {"randomness": "any"}, "randomness must be"),
        ((MATRIX,), {"in_dims": [0]}, "a list of tuples"),
        ((MATRIX,), {"in_dims": []}, "a list of tuples"),
        ((MATRIX,), {"samples": MATRIX}, "samples: each one must be a tuple"),
        ((MATRIX,), {"samples": 3}, "samples must be a list"),
        (((MATRIX, 1),), {"samples": [((MATRIX, 2),)]}, "only tensors may differ"),
        ((MATRIX,), {"rtol": "1e-3"}, "rtol must be"),
        ((MATRIX,), {"atol": -1}, "atol must be"),
    ],
)
def test_bad_input(args, options, words):
    with pytest.raises(InputError, match=words):
        check_vmap(lambda x: x * 2, args, **options)
