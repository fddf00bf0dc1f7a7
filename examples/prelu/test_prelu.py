"""Run with `pytest examples/prelu`. With `--vmapguard-audit`, the first test alone shows faults."""

import pytest
import torch

from pytest_vmapguard import check_op, check_vmap

if torch.__version__ < "2.8":
    pytest.skip("custom_op takes tags from torch 2.8 on", allow_module_level=True)

import prelu_composite
import prelu_monolithic

X = torch.linspace(-2, 2, 24).reshape(2, 3, 4).requires_grad_()
WEIGHT = torch.tensor([0.1, 0.25, 0.5], requires_grad=True)


@pytest.mark.parametrize(
    "prelu", [prelu_composite.prelu, prelu_monolithic.prelu], ids=["composite", "monolithic"]
)
def test_matches_torch(prelu):
    torch.testing.assert_close(prelu(X, WEIGHT), torch.nn.functional.prelu(X, WEIGHT))


def test_the_kernel_is_sound():
    assert check_op(prelu_composite.prelu_kernel, (X.detach(), WEIGHT.detach()[:, None])) == []


def test_the_composite_batches_and_differentiates():
    assert check_vmap(prelu_composite.prelu, (X, WEIGHT)).undecided == ()
    assert torch.autograd.gradcheck(
        prelu_composite.prelu, (X.double(), WEIGHT.double()), check_forward_ad=True
    )


def test_the_audit_finds_the_faults_of_the_monolith():
    findings = check_op(prelu_monolithic.prelu, (X, WEIGHT), raise_exception=False)
    assert [finding.check for finding in findings] == ["batching-rule", "wrong-tag", "layout", "gradient"]
