import contextlib
import json
import math
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_vmapguard import catalog, guard
from pytest_vmapguard.catalog import Outcome, data_files, remedy
from pytest_vmapguard.catalog.replacements import REPLACEMENTS

INSTALLED = catalog.load(torch.__version__)
CONSTANTS = {
    "torch": torch, "F": F, "math": math, "rtol": 0.5, "atol": 0.2, "low": 0.125, "high": 0.75, "q": 0.3,
    "n": 5, "size": 4, "step": 1, "margin": 0.3, "total": 7, "window": torch.hann_window(4),
}  # fmt: skip


def one_sample(generator):
    """A value for each tensor that the replacements name."""

    def real(*shape):
        return torch.rand(shape, generator=generator) * 2 - 1

    lu, pivots = torch.linalg.lu_factor(real(3, 3) + 3 * torch.eye(3))
    order = torch.randperm(5, generator=generator)
    return {
        **{name: real(5) for name in "xyz"},
        "index": order,
        "labels": order[:2],
        "bags": order[:4].view(2, 2) % 3,
        "start": order[0] % 3,
        "repeats": torch.tensor([0, 1, 3, 2, 1])[order],
        "mask": order % 2 == 0,
        "sign": real(5).sign(),
        "target": real(5).softmax(0),
        "edges": real(5).sort().values,
        "value": real(),
        "matrix": real(3, 3),
        "a": real(2, 3),
        "b": real(4, 1),
        "lu": lu,
        "pivots": pivots,
        "weight": real(2, 5, 5),
        "image": real(1, 2, 3, 3),
        "x_t": real(1, 3),
        "h": real(1, 2),
        "w_ih": real(2, 3),
        "w_hh": real(2, 2),
    }


@pytest.fixture(scope="module")
def samples():
    generator = torch.Generator().manual_seed(0)
    return [one_sample(generator) for _ in range(4)]


@contextlib.contextmanager
def fallback_disabled():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


def function_of(expression, derivative):
    def evaluate(tensors):
        result = eval(expression, CONSTANTS | {name: tensor.clone() for name, tensor in tensors.items()})
        return torch.tensor(result) if isinstance(result, bool) else result

    def jacobians(tensors):
        floats = {
            name: tensors[name]
            for name in ("x", "y", "matrix", "image")
            if re.search(rf"\b{name}\b", expression)
        }
        return torch.func.jacrev(lambda inputs: evaluate(tensors | inputs))(floats)

    return jacobians if derivative else evaluate


def stack(trees):
    return torch.utils._pytree.tree_map(lambda *leaves: torch.stack(leaves), *trees)


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
@pytest.mark.parametrize("replacement", REPLACEMENTS, ids=lambda replacement: replacement.ops.split()[0])
def test_a_replacement_is_batched_and_equals_the_original(replacement, samples):
    for derivative in {False, "backward" in replacement.ops}:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = stack([function_of(replacement.slow, derivative)(sample) for sample in samples])
        with fallback_disabled(), guard():  # Only the guard sees a rule that loops.
            actual = torch.vmap(function_of(replacement.fast, derivative))(stack(samples))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("replacement", REPLACEMENTS, ids=lambda replacement: replacement.ops.split()[0])
def test_a_replacement_is_for_ops_that_some_torch_cannot_batch(replacement):
    for name in set(replacement.ops.split()) - {
        "index_select",
        "index_select_backward",
    }:  # It calls index_add.
        versions = map(catalog.load, data_files.read(data_files.OPS).versions)
        ops = [
            op
            for data in versions
            for op in (data.op(f"aten::{name}"), *data.overloads(f"aten::{name}"))
            if op
        ]
        assert any(op.loop or op.vmap.outcome in (Outcome.FALLS_BACK, Outcome.RAISES) for op in ops), name
        assert replacement.fast in remedy(f"aten::{name}")


@pytest.mark.parametrize("fused_layer", [False, True])
def test_the_remedies_for_attention_work(fused_layer):
    layer = (
        torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True).eval().requires_grad_(False)
    )
    attend = layer if fused_layer else lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])
    batch = torch.rand(3, 2, 5, 4)
    expected = torch.stack([attend(x) for x in batch])
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with fallback_disabled(), sdpa_kernel(SDPBackend.MATH):
            torch.testing.assert_close(torch.vmap(attend)(batch), expected)
            torch.vmap(torch.func.jacrev(attend))(batch)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("aten::lerp_.Scalar", ["Use `lerp`", 'batching.repair("aten::lerp_.Scalar")']),
        ("aten::lerp_", ["Use `lerp`", 'batching.repair("aten::lerp_")']),
        ("aten::scatter_", ["Use `scatter`"]),
        ("aten::masked_fill_.Tensor", ["torch.where(mask, value, x)"]),
        ("aten::index_add_", ["a loop if `index` is batched", "accumulate=True"]),
        ("aten::index_fill_.int_Scalar", ["index_put"]),
        ("aten::index_fill_.int_Tensor", ["if `index` or `value` is batched", "index_put"]),
        ("aten::randperm.generator", ["if randomness is 'different'", "argsort"]),
        ("aten::t_copy", ["the view `t`"]),
        ("aten::histc.default", ["scatter_add", 'repair("aten::histc")']),
        ("aten::_scaled_dot_product_efficient_attention_backward", ["sdpa_kernel(SDPBackend.MATH)"]),
        ("aten::_transformer_encoder_layer_fwd", ["set_fastpath_enabled(False)"]),
        ("aten::gru.input", ["`hx`"]),
        ("aten::nonzero", ["torch.where"]),
        ("aten::add.out", ["`out=`"]),
        ("aten::from_a_later_torch", ["outside vmap"]),
        ("mylib::squash", ['register_vmap("mylib::squash"', 'register_pointwise("mylib::squash")']),
        ("torch.isclose", ["atol + rtol"]),
        ("", ["outside vmap"]),
    ],
)
def test_remedy(op, words):
    assert all(word in remedy(op) for word in words), remedy(op)


def test_the_legacy_vmap_is_sent_to_its_repair_unless_it_raises():
    assert remedy("aten::isclose", legacy=True) == remedy("aten::tanh_backward", legacy=True)
    assert "batching.repair()" in remedy("aten::isclose", legacy=True)
    assert "jacrev" not in remedy("aten::isclose", legacy=True)
    assert remedy("aten::argwhere", legacy=True).startswith(remedy("aten::argwhere"))
    assert "register_vmap" in remedy("mylib::squash", legacy=True)
    assert "Use torch.func.vmap" in remedy("aten::alias", legacy=True)


def test_a_remedy_names_a_repair_exactly_where_there_is_one():
    repairs = set(json.loads((data_files.DATA / "repairs.json").read_text()))
    assert {name for name in catalog.op_names() | repairs if "batching.repair(" in remedy(name)} == repairs


def test_a_plain_form_that_a_remedy_names_is_batched():
    advised = [name for name in INSTALLED.op_names() if "in place of the in-place" in remedy(name)]
    advised = [name for name in advised if INSTALLED.op(name).vmap.outcome is Outcome.FALLS_BACK]
    assert "aten::clamp_" in advised
    for name in advised:
        plain = re.sub(r"_(?=\.|$)", "", name, count=1)
        keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode")
        if INSTALLED.op(plain):
            assert any(f"\n{key}" in torch._C._dispatch_dump(plain) for key in keys), name
