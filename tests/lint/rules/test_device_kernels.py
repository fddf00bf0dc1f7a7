import json

import pytest

ATTENTION = """\
import torch
from torch.func import grad, vmap
def attend(q):
    return torch.nn.functional.scaled_dot_product_attention(q * 2, q, q).sum()
vmap(grad(attend))({})
"""
SHAPE = "4, 1, 2, 16, 32"
ON_CPU = [("VG201", ["the CPU"]), ("VG202", ["the CPU"])]
ON_CUDA = [("VG202", ["CUDA"])]
ON_BOTH = [("VG201", ["the CPU"]), ("VG202", ["the CPU", "CUDA"])]


def named_devices(workspace, *options):
    found = workspace.json(*options)
    return [(f["code"], [d for d in ("the CPU", "CUDA") if f"on {d}" in f["message"]]) for f in found]


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (f"torch.randn({SHAPE})", ON_BOTH),
        (f"torch.randn({SHAPE}, device='cuda:0')", ON_CUDA),
        (f"torch.randn({SHAPE}, device=torch.device('cuda')).half()", ON_CUDA),
        (f"torch.randn({SHAPE}).cuda().to(torch.float16)", ON_CUDA),
        (f"torch.randn({SHAPE}, device='cuda').to('cpu')", ON_CPU),
        (f"torch.randn({SHAPE}, device='cuda').to(input())", ON_BOTH),
        (f"torch.randn({SHAPE}, device='cuda' if torch.cuda.is_available() else 'cpu')", ON_BOTH),
    ],
)
def test_a_tensors_own_device_chooses_the_kernels(workspace, tensor, expected):
    workspace.write({"t.py": ATTENTION.format(tensor)})
    assert named_devices(workspace) == expected


def test_the_setting_and_the_option_choose_them_elsewhere(workspace):
    workspace.write({"t.py": ATTENTION.format(f"torch.randn({SHAPE})")})
    workspace.configure('device = "cuda"')
    assert named_devices(workspace) == ON_CUDA
    assert named_devices(workspace, "--device=cpu") == ON_CPU
    assert named_devices(workspace, "--device=both") == ON_BOTH
    refused = workspace.lint("--device=gpu")
    assert (refused.status, "one of cpu, cuda, both" in refused.err) == (2, True)


def test_a_known_device_does_not_hide_a_branch(workspace):
    function = "lambda x: x.item() if x.device.type == 'cuda' else x"
    workspace.write({"t.py": f"import torch\ntorch.vmap({function})(torch.ones(2).cuda())"})
    assert workspace.found() == ["t.py:2 VG102"]


def test_sarif_paths_start_at_the_repository(workspace, monkeypatch):
    workspace.write({"pkg/pyproject.toml": "", "pkg/t.py": "from functorch import vmap\n"})
    monkeypatch.chdir("pkg")
    [result] = json.loads(workspace.lint("--output-format=sarif").out)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "pkg/t.py"


@pytest.mark.parametrize(
    ("error", "expected"), [("(ImportError, OSError)", []), ("KeyError", ["t.py:4 VG401"])]
)
def test_the_arm_for_an_old_torch_may_import_the_old_vmap(workspace, error, expected):
    workspace.write(
        {"t.py": f"try:\n  from torch import vmap\nexcept {error}:\n  from functorch import vmap\n"}
    )
    assert workspace.found() == expected
