import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_vmapguard.guarding import capture
from tests.guard import samples
from tests.guard.samples import X, body_line, histogram, needs_legacy_probes, windows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_record_has_the_device():
    with capture() as seen:
        vmap(histogram)(X.cuda())
    assert [(found.op, found.device) for found in seen.fallbacks] == [("aten::histc", "cuda")]


def test_backward_on_autograds_thread_is_placed_at_the_users_call():
    with capture() as seen:
        jacrev(windows)(X[0].cuda())
    assert [(found.backward, found.device, found.file) for found in seen.fallbacks] == [
        (True, "cuda", __file__)
    ]


def test_trace_follows_backward_onto_autograds_thread():
    with capture() as seen, seen.trace() as trace:
        jacrev(windows)(X[0].cuda())
    assert [(found.file, found.line) for found in seen.fallbacks] == [(samples.__file__, body_line(windows))]
    assert any(kernel.backward and kernel.device == "cuda" and not kernel.loop for kernel in trace.kernels)


@needs_legacy_probes
def test_legacy_vmap_counts_but_not_gradchecks():
    row = X[0].cuda().double().requires_grad_()
    with capture() as seen:
        torch.autograd.functional.jacobian(F.gelu, row, vectorize=True)
        torch.autograd.gradcheck(F.silu, row, check_batched_grad=True)
    assert [(found.op, found.batch_size, found.file) for found in seen.fallbacks] == [
        ("aten::gelu_backward", 6, __file__)
    ]


def test_attention_backward_falls_back_with_the_same_gradients():
    heads = torch.randn(3, 1, 2, 16, 32, device="cuda")
    per_sample = vmap(grad(lambda x: F.scaled_dot_product_attention(x, x, x).square().sum()))
    with capture() as seen, sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        result = per_sample(heads)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(result, per_sample(heads), atol=1e-3, rtol=1e-3)
    assert any(
        "efficient_attention_backward" in found.op and found.device == "cuda" for found in seen.fallbacks
    )


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell])
def test_rnn_cells_fall_back_with_the_same_values(kind):
    cell, rows = kind(6, 3).cuda(), X.cuda()
    with capture() as seen:
        result = vmap(cell)(rows)
    torch.testing.assert_close(result, cell(rows), atol=1e-4, rtol=1e-4)
    assert {(found.device, found.file) for found in seen.fallbacks} == {("cuda", __file__)}
