"""The catalog's answers to a linter, held against what the installed torch does with the same code."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.func import grad, jacfwd, jacrev, vmap

from pytest_vmapguard import catalog
from pytest_vmapguard.catalog import Argument, Call, Cause, Result, Stack
from pytest_vmapguard.catalog.versions import catalogued

DATA = catalog.load("2.13")
X = Argument(batched=True, differentiated=False, kind="tensor")
SHARED = Argument(batched=False, differentiated=False, kind="tensor")
TRACKED = Argument(batched=False, differentiated=True, kind="tensor")
BOTH = Argument(batched=True, differentiated=True, kind="tensor")
UNKNOWN = Argument()
given = Argument.constant
FINE, LOOP = "fine", "loop"


def ranked(rank):
    return Argument(batched=True, differentiated=False, kind="tensor", rank=rank)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def really(stack, function, randomness):
    transforms = {
        Stack.VMAP: lambda: vmap(function, randomness=randomness),
        Stack.VMAP_GRAD: lambda: vmap(grad(lambda x: function(x).square().sum())),
        Stack.JACREV: lambda: jacrev(function),
        Stack.JACREV_NO_GRAD: lambda: torch.no_grad()(jacrev(function)),
        Stack.JACFWD: lambda: jacfwd(function),
    }
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter("always")
        try:
            transforms[stack]()(torch.rand(3, 4, 4))
        except RuntimeError:
            return "raises"
    return LOOP if any("performance drop" in str(warning.message) for warning in log) else FINE


def predicted(data, name, stack, call):
    effects = data.spelling(f"torch.{name}").predict(stack, call)
    return (effects[0].cause or LOOP) if effects else FINE


def normal(x):
    return distributions.Normal(x, 1.0, validate_args=False)


def module_call(training=None, **constructor):
    return Call(
        [X], constructor=Call(kwargs={k: given(v) for k, v in constructor.items()}), training=training
    )


VMAP, GRAD = Stack.VMAP, Stack.VMAP_GRAD
ATTENTION = "nn.functional.scaled_dot_product_attention"
CELL = nn.GRUCell(4, 4)
DRAW = Call(constructor=Call([X, given(1.0)]), randomness="different")
CASES = [
    ("sin", VMAP, torch.sin, Call([X]), FINE),
    ("histc", VMAP, torch.histc, Call([X]), LOOP),
    ("histc", VMAP, lambda x: x + torch.ones(4).histc(4), Call([SHARED, given(4)]), FINE),
    ("histc", Stack.JACREV, lambda x: x + x.detach().histc(4), Call([SHARED, given(4)]), FINE),
    ("Tensor.clamp_", VMAP, lambda x: x.clamp_(0, 1), Call([X, given(0), given(1)]), LOOP),
    ("Tensor.lerp_", VMAP, lambda x: x.lerp_(x + 1, 0.5), Call([X, X, UNKNOWN]), LOOP),
    (
        "Tensor.__iadd__",
        VMAP,
        lambda x: torch.ones(4, 4).__iadd__(x),
        Call([SHARED, X]),
        Cause.UNBATCHED_WRITE,
    ),
    ("where", VMAP, lambda x: torch.where(x > 0.5), Call([X]), Cause.DYNAMIC_SHAPE),
    ("where", VMAP, lambda x: torch.where(x > 0.5, x, 0), Call([X, X, given(0)]), FINE),
    ("where", GRAD, lambda x: x * torch.where(x > 0.5, 1, 0), Call([X, given(1), given(0)]), FINE),
    (
        "nonzero",
        VMAP,
        lambda x: x.nonzero(as_tuple=True),
        Call([X], {"as_tuple": given(True)}),
        Cause.DYNAMIC_SHAPE,
    ),
    ("masked_select", VMAP, lambda x: x.masked_select(x > 0.5), Call([X, X]), Cause.DYNAMIC_SHAPE),
    ("masked_select", VMAP, lambda x: x.masked_select(torch.eye(4) > 0), Call([X, SHARED]), FINE),
    ("masked_fill", VMAP, lambda x: x.masked_fill(x > 0.5, 0.0), Call([X, X, given(0.0)]), FINE),
    ("masked_fill", VMAP, lambda x: x.masked_fill(x > 0.5, x.min()), Call([X, X], {"value": X}), LOOP),
    ("repeat_interleave", VMAP, lambda x: x.repeat_interleave(2), Call([X, given(2)]), FINE),
    ("repeat_interleave", VMAP, lambda x: x[0].repeat_interleave(x[0].argsort()), Call([X, X]), LOOP),
    ("topk", VMAP, lambda x: x.topk(x[0].argmax()), Call([X, X]), Cause.ITEM),
    ("Tensor.view", VMAP, lambda x: x.view(-1, (x > 1).sum() + 2), Call([X, given(-1), X]), Cause.ITEM),
    ("max", VMAP, lambda x: torch.max(x, -x), Call([X, X]), FINE),
    ("equal", VMAP, lambda x: torch.equal(x, x), Call([X, X]), Cause.NO_RULE),
    ("randn", VMAP, lambda x: x + torch.randn(4), Call([given(4)]), Cause.RANDOMNESS),
    ("randn", VMAP, lambda x: x + torch.randn(4), Call([given(4)], randomness="same"), FINE),
    ("Tensor.unfold", VMAP, lambda x: x.unfold(0, 2, 1), Call([X, given(0), given(2), given(1)]), FINE),
    ("Tensor.unfold", GRAD, lambda x: x.unfold(0, 2, 1), Call([BOTH, given(0), given(2), given(1)]), LOOP),
    ("nn.functional.mish", Stack.JACREV, F.mish, Call([TRACKED]), FINE),
    ("nn.functional.mish", Stack.JACREV_NO_GRAD, F.mish, Call([TRACKED]), LOOP),
    ("nn.functional.one_hot", VMAP, lambda x: F.one_hot(x.long()), Call([X]), Cause.DYNAMIC_SHAPE),
    ("nn.functional.one_hot", VMAP, lambda x: F.one_hot(x.long(), 7), Call([X, given(7)]), FINE),
    ("nn.functional.dropout", Stack.JACFWD, F.dropout, Call([TRACKED]), Cause.RANDOMNESS),
    ("nn.functional.dropout", VMAP, lambda x: F.dropout(x, 0.0), Call([X, given(0.0)]), FINE),
    (
        "nn.functional.dropout",
        VMAP,
        lambda x: F.dropout(x, training=False),
        Call([X], {"training": given(False)}),
        FINE,
    ),
    (ATTENTION, VMAP, lambda x: attend(x[None]), Call([ranked(3)] * 3), FINE),
    (ATTENTION, VMAP, lambda x: attend(x[None, None]), Call([ranked(4)] * 3), LOOP),
    ("nn.Dropout", VMAP, nn.Dropout(), module_call(True), Cause.RANDOMNESS),
    ("nn.Dropout", VMAP, nn.Dropout().eval(), module_call(False), FINE),
    ("nn.BatchNorm1d", VMAP, nn.BatchNorm1d(4), module_call(True), Cause.RUNNING_STATS),
    (
        "nn.BatchNorm1d",
        VMAP,
        nn.BatchNorm1d(4, track_running_stats=False),
        module_call(True, track_running_stats=False),
        FINE,
    ),
    ("nn.GRU", VMAP, nn.GRU(4, 2), module_call(), Cause.NO_RULE),
    ("nn.GRUCell", VMAP, lambda x: CELL(x, x), Call([X, X]), LOOP),
    ("distributions.Normal.sample", VMAP, lambda x: normal(x).sample(), DRAW, FINE),
    (
        "distributions.Normal.rsample",
        VMAP,
        lambda x: normal(x).rsample(),
        DRAW,
        Cause.RANDOMNESS,
    ),
]


@pytest.mark.parametrize(
    ("name", "stack", "function", "call", "expected"), CASES, ids=[case[0] for case in CASES]
)
def test_a_prediction_is_what_torch_does(name, stack, function, call, expected):
    assert predicted(DATA, name, stack, call) == expected
    # Other versions may batch more or less than the one that `expected` is for.
    outcome = predicted(catalog.load(torch.__version__), name, stack, call)
    if ".".join(torch.__version__.split(".")[:2]) not in catalogued():
        pytest.skip(f"the catalog has no data for torch {torch.__version__}")
    assert really(stack, function, call.randomness) == ("raises" if isinstance(outcome, Cause) else outcome)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("histc", Call([UNKNOWN])),
        ("where", Call([X], complete=False)),
        ("randn", Call(randomness=None)),
        ("masked_fill", Call([X, X, UNKNOWN])),
        ("Tensor.normal_", Call([UNKNOWN], randomness="different")),
        ("nn.functional.one_hot", Call([X, UNKNOWN])),
        ("nn.functional.dropout", Call([X], {"training": UNKNOWN})),
        (ATTENTION, Call([X, X, X])),
        ("nn.BatchNorm1d", module_call(training=None)),
        ("nn.BatchNorm1d", Call([X], training=True)),
    ],
)
def test_nothing_is_predicted_from_what_is_not_known(name, call):
    assert DATA.spelling(f"torch.{name}").predict(VMAP, call) == []


@pytest.mark.parametrize(
    ("weight", "op"),
    [(given(0.5), "aten::lerp_.Scalar"), (X, "aten::lerp_.Tensor"), (UNKNOWN, "aten::lerp_")],
)
def test_the_overload_is_named_as_far_as_it_is_known(weight, op):
    effects = DATA.spelling("torch.Tensor.lerp_").predict(VMAP, Call([X, X, weight]))
    assert [effect.op for effect in effects] == [op]


@pytest.mark.parametrize(
    ("name", "result", "traits"),
    [
        ("sigmoid", Result.TENSOR, {"pointwise", "differentiable"}),
        ("cumsum", Result.TENSOR, {"differentiable"}),
        ("argmax", Result.TENSOR, set()),
        ("Tensor.__gt__", Result.BOOL_TENSOR, {"pointwise"}),
        ("unbind", Result.TENSORS, {"view", "differentiable"}),
        ("Tensor.shape", Result.PYTHON, set()),
        ("max", Result.VARIES, {"differentiable"}),
    ],
)
def test_what_a_spelling_gives(name, result, traits):
    spelling = DATA.spelling(f"torch.{name}")
    assert spelling.result is result
    assert {trait for trait in ("pointwise", "view", "differentiable") if getattr(spelling, trait)} == traits
