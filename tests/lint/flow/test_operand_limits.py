"""Each program is linted and also run, so that a finding stands only where torch does raise."""

import pytest
import torch

from pytest_vmapguard import catalog, guard
from pytest_vmapguard.catalog import data_files
from pytest_vmapguard.catalog.operand_limits import OPERAND_LIMITS

VERSION = ".".join(torch.__version__.split(".")[:2])
HEAD = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, vmap
points, images, matrix = torch.rand(4, 3), torch.rand(4, 2, 3, 3), torch.eye(3)
"""
LAST = "torch.channels_last"
CASES = {
    "vmap(F.normalize)(points)": "VG108",
    "vmap(lambda x: F.normalize(x, dim=0))(points)": None,
    "vmap(F.normalize)(images)": None,
    "vmap(lambda x: x.sum(dim=(0, 1)))(points)": "VG108",
    "vmap(lambda x: x.softmax(-2))(points)": "VG108",
    "vmap(lambda x: x.sum(0))(points[:, 0])": None,
    "vmap(lambda x: x.std(True))(points)": None,
    "vmap(lambda x: x.unsqueeze(1))(points)": None,
    "vmap(lambda x: x.unsqueeze(2))(points)": "VG108",
    "vmap(lambda x: torch.stack([x, x], 1))(points)": None,
    "vmap(lambda x: torch.cat([x, x], 1))(points)": "VG108",
    "vmap(lambda x: x.view(x.size(1), -1))(points)": "VG108",
    "vmap(lambda x: x[:, 0])(points)": "VG108",
    "vmap(lambda x: x[:, None][..., 0])(points)": None,
    "vmap(lambda x: x.sum(1) if x.dim() > 1 else x)(points)": None,
    "vmap(nn.Flatten())(points)": "VG108",
    "vmap(nn.Softmax(dim=1))(points)": "VG108",
    "vmap(nn.BatchNorm2d(2).eval())(images)": "VG108",
    "vmap(nn.Conv2d(2, 2, 1))(images)": None,
    "vmap(lambda x: torch.mm(x, matrix))(points)": "VG108",
    f"vmap(lambda x: x[None].contiguous(memory_format={LAST}))(images)": "VG203",
    f"vmap(lambda x: x * x[None].is_contiguous(memory_format={LAST}))(images)": "VG203",
    "vmap(lambda x: x.clone(memory_format=torch.contiguous_format))(images)": None,
    f"vmap(lambda x: x + images.contiguous(memory_format={LAST}))(images)": None,
    "vmap(lambda x: matrix.to_sparse() @ x[:, None])(points)": "VG203",
    "vmap(lambda x: matrix.to_sparse().to_dense() @ x[:, None])(points)": None,
    "vmap(lambda x: x * (matrix.to_sparse() @ matrix))(points)": None,
    "vmap(torch.sparse.mm, (0, None))(torch.rand(4, 3, 3).to_sparse(), matrix)": "VG201",
    "with torch.no_grad(): hessian(lambda x: F.mish(x).sum())(points)": "VG203",
    "with torch.no_grad(): jacfwd(jacrev(nn.SiLU()))(points)": "VG203",
    "with torch.no_grad(): jacfwd(grad(lambda x: F.silu(x).sum()))(points)": None,
    "with torch.no_grad(): hessian(lambda x: (x.tanh() * F.silu(points)).sum())(points)": None,
    "with torch.no_grad(): jacrev(jacrev(lambda x: F.gelu(x).sum()))(points)": None,
    "hessian(lambda x: F.silu(x).sum())(points)": None,
}


@pytest.mark.parametrize(("code", "expected"), CASES.items())
def test_the_linter_agrees_with_torch(workspace, code, expected):
    workspace.write({"t.py": HEAD + code})
    found = [item["code"] for item in workspace.json(f"--torch-version={VERSION}", "--no-cache")]
    assert found == [expected] * bool(expected)
    if expected is None:
        exec(HEAD + code, {})
    elif expected == "VG201":
        with pytest.raises(AssertionError, match="_sparse_mm"), guard():
            exec(HEAD + code, {})
    else:
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            exec(HEAD + code, {})


def test_a_dim_that_the_batch_lacks_too_is_not_blamed_on_vmap(workspace):
    workspace.write({"t.py": HEAD + "vmap(lambda x: x.sum(2))(points)"})
    assert workspace.found() == []


def test_every_catalogued_torch_has_limits():
    assert data_files.read(OPERAND_LIMITS).versions == tuple(catalog.versions.catalogued())
