"""The linter reports a rule that loops for the same calls as the guard."""

import pytest
import torch

from pytest_vmapguard.guarding import capture

PREAMBLE = """\
import torch
from torch.func import grad, jacfwd, vmap

x, index = torch.rand(4, 6), torch.zeros(4, 2, dtype=torch.long)
"""
needs_get_kernel = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs torch 2.9")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("vmap(torch.block_diag)(x, x)", "VG201"),
        ("vmap(lambda a: torch.block_diag(torch.eye(2), a))(x)", "VG201"),
        ("vmap(lambda a: a + torch.block_diag(torch.eye(2), torch.eye(4)))(x)", None),
        ("jacfwd(lambda a: torch.block_diag(a, a))(x)", "VG202"),
        ("vmap(lambda a, i: a.index_add(0, i, a[:2]))(x, index)", "VG201"),
        ("vmap(lambda a, i: a.index_add(0, i, a[:2]), in_dims=(0, None))(x, index[0])", None),
        ("vmap(lambda a, i: a.clone().index_fill_(0, i, 1.0))(x, index)", "VG201"),
        ("vmap(lambda a, i: a.index_fill(0, i, 1.0))(x, index)", None),
        ("vmap(lambda a: a.index_fill(0, index[0], a.sum()))(x)", "VG201"),
        ("vmap(lambda a, i: a.index_select(0, i))(x, index)", None),
        ("vmap(grad(lambda a, i: a.index_select(0, i).sum()))(x, index)", "VG202"),
        ("vmap(grad(lambda a: a.index_select(0, index[0]).sum()))(x)", None),
        ("vmap(grad(lambda a, i: a[i].sum()))(x, index)", None),
        pytest.param(
            "vmap(lambda a: a[torch.randperm(6)], randomness='different')(x)", "VG201", marks=needs_get_kernel
        ),
        ("vmap(lambda a: a[torch.randperm(6)], randomness='same')(x)", None),
    ],
)
def test_linter_and_guard_agree(workspace, line, code):
    workspace.write({"model.py": f"{PREAMBLE}{line}\n"})
    run = workspace.lint()
    with capture() as seen:
        exec(PREAMBLE + line, {})
    reported = [text.split()[0] for text in run.out.splitlines() if text.startswith("VG")]
    assert reported == ([code] if code else []), run.out
    assert len(seen.fallbacks) == len(reported)
