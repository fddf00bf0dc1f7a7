"""VG301 and VG302. Each kernel's label is held against what it does on real tensors."""

from textwrap import dedent, indent

import pytest
import torch

PRELUDE = """\
import math
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
SLOPE = 1 / math.sqrt(2)
TABLE = torch.tensor([1.0, 2.0])
def soft(v, beta=2.0): return torch.log1p(torch.exp(beta * v)) / beta
def centred(v): return v - v.mean()
"""
POINTWISE = [
    "return x * torch.sigmoid(k * y)",
    "return torch.where(x > 0, x, y * x)",
    "return 0.5 * x * (1 + torch.erf(y * SLOPE))",
    "return F.gelu(x, approximate='tanh') * y",
    "return F.hardswish(x) + F.logsigmoid(y) + F.softsign(x)",
    "return torch.max(x, y).clamp(min=-k)",
    "return torch.special.expit(x).multiply(y)",
    "return (x.float() * y).to(x.dtype)",
    "return soft(x) - soft(y, beta=k)",
    "out = x.clone()\nout.mul_(y).add_(1)\nreturn out",
    "out = x * y\nout += 1\nout[out < 0] = 0\nreturn out",
    "out = torch.empty_like(x)\ntorch.add(x, y, out=out)\nreturn out",
    "assert x.shape == y.shape and (x == x).all()\nreturn x // y",
    "if x.isnan().any():\n    raise ValueError\nreturn x * y",
    "if k > 1:\n    return x * y\nreturn x + y",
    "z = x\nfor _ in range(3):\n    z = z * y + math.pi\nreturn z",
    "return x / y.abs().clamp_min(torch.finfo(x.dtype).eps)",
    "a, b = x.sin(), y.cos()\nreturn torch.ops.aten.mul.Tensor(a, b)",
    "with torch.no_grad():\n    return abs(x) ** 2 - y",
    "return x.masked_fill(y > 0, float('-inf'))",
    "def square(v):\n    return v * v\nreturn square(x) + square(y)",
    "return torch.where(x > 0, y, torch.tensor(-1.0)) + torch.minimum(x, x.new_zeros(()))",
    "out = x * y\nlow = x < 0\nout[low] = 0\nreturn out",
    "a, b = torch.broadcast_tensors(x, y)\nreturn torch.atan2(a, b)",
    "z = y\nfor c in (1.0, 0.5):\n    z = z * x + c\nreturn z",
    "return F.mse_loss(x, y, reduction='none')",
    "z = torch.complex(x, y)\nreturn z.real * z.imag",
    "out = x.clone()\nout[~(x > 0) & (y > 0)] = 1\nreturn out",
    "if x.numel() == 0:\n    return x.clone()\nreturn x * y",
]
NOT_POINTWISE = [
    "return x.abs().cumsum(-1) + y",
    "return (x - x.mean()) * y",
    "return torch.softmax(x * y, dim=-1)",
    "return F.normalize(x, dim=-1) * y",
    "return F.layer_norm(x, x.shape[-1:]) + y",
    "return x @ y",
    "return x.flip(0) + y",
    "return x + y.roll(1, -1)",
    "return (x + y).t().contiguous()",
    "return x.T * y",
    "return x / x.max() + y",
    "return x - y.max(dim=-1, keepdim=True).values",
    "values, _ = torch.sort(x + y)\nreturn values",
    "return x[:, 1:] - y[:, :-1]",
    "return (x * y).flatten()",
    "return torch.cat([x, y])",
    "return torch.stack((x, y), dim=-1)",
    "return x * torch.arange(x.shape[-1]) + y",
    "return torch.tril(x) + y",
    "return centred(x) * y",
    "return x.flatten().cumsum(0).view_as(x) + y",
    "return x.reshape(-1).cumsum(0).reshape(x.shape) + y",
    "out = x + y\nout[0] = 0\nreturn out",
    "out = x.clone()\nout[1:] += y[:-1]\nreturn out",
    "out = x + y\nout -= out.min()\nreturn out",
    "out = x + y\nout.cumsum_(0)\nreturn out",
    "if k > 1:\n    x = x.cumprod(0)\nreturn x + y",
    "return x / torch.linalg.norm(y)",
    "return x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)",
    "return torch.fft.fft(x).real + y",
    "return x / y.abs().max().item()",
    "a, b = (x * y).chunk(2, dim=-1)\nreturn a * b.sigmoid()",
    "return torch.einsum('ij,jk->ik', x, y)",
    "return F.mse_loss(x, y)",
    "return torch.trapezoid(x * y)",
    "return torch.from_numpy(np.cumsum(x.numpy(), 0)) + y",
    "out = x * y\nfor i in range(1, len(x)):\n    out[i] = 0.9 * out[i - 1] + x[i]\nreturn out",
]
POINTWISE_BUT_NOT_EVIDENTLY = [
    "return torch.stack([x, y]).amax(0)",
    "return torch.logsumexp(torch.stack([x, y], dim=-1), dim=-1)",
    "return (x.reshape(-1) * y.reshape(-1)).reshape(x.shape)",
    "return (x.flatten() + y.flatten()).view_as(x)",
    "return (x.t() * y.t()).t()",
    "return (x[..., None] ** torch.arange(3)).sum(-1) + y",
    "return (x.unsqueeze(-1) * TABLE).sum(dim=-1) + y",
    "return torch.stack([x, y], -1) @ TABLE",
    "return TABLE[(x > y).long()]",
    "return x * TABLE.sum() + y",
    "return x * torch.arange(3).sum() + y",
    "out, m = torch.zeros_like(x), x > 0\nout[m] = x[m] * y[m]\nreturn out",
    "out = torch.empty_like(x)\nfor i in range(len(x)):\n    out[i] = x[i] * y[i]\nreturn out",
    "out = torch.empty_like(x)\nout[:2] = x[:2] * y[:2]\nout[2:] = x[2:] * y[2:]\nreturn out",
    "return torch.from_numpy(x.numpy() * y.numpy())",
    "total = x.sum()\nrepr(total)\nreturn x * y",
    "if (x > 100).any():\n    x = x.clamp(max=100)\nreturn x * y",
    "return x + torch.broadcast_tensors(x, y)[1]",
    "return x * y + torch.zeros(x.shape, dtype=x.dtype)",
    "return (x * y).unsqueeze(0).squeeze(0)",
    "return torch.frexp(x)[0] + y",
    "return torch.einsum('ij,ij->ij', x, y)",
    "return torch.from_numpy(np.maximum(x.numpy(), y.numpy()))",
    "ts = [x, y, None]\nfor i in range(2, 3):\n    ts[i] = ts[i - 1] * ts[i - 2]\nreturn ts[2]",
    "pair = (x.sin(), y.cos())\nreturn pair[0] * pair[1]",
    "out = torch.empty_like(x)\nout.view(-1).copy_((x * y).view(-1))\nreturn out",
]
NOT_POINTWISE_BUT_NOT_EVIDENTLY = [
    "return x * y / x.numel()",
    "return x * y * x.shape[0]",
    "return x * y + torch.rand_like(x)",
    "return F.dropout(x, 0.5) * y",
    "if x.sum() > 0:\n    return x * y\nreturn x + y",
    "out = x * y\nview = out[0]\nview.zero_()\nreturn out",
    "return x * y + torch.randn(4)",
]


def source(body, tags=""):
    return (
        f'{PRELUDE}@torch.library.custom_op("tags::op", mutates_args=(){tags})\n'
        f"def op(x: Tensor, y: Tensor, k: float) -> Tensor:\n{indent(body, '    ')}\n"
    )


def behaves_pointwise(body):
    """Whether the kernel gives each element the result that it gives that element alone."""
    names = {}
    exec(f"{PRELUDE}def op(x, y, k):\n{indent(body, '    ')}", names)
    x, y = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng():
        whole = names["op"](x, y, 2.0)
        if whole.shape != x.shape:
            return False
        alone = [
            names["op"](a.view(1, 1), b.view(1, 1), 2.0) for a, b in zip(x.view(-1), y.view(-1), strict=True)
        ]
    is_shaped = all(one.shape == (1, 1) for one in alone)
    return is_shaped and torch.allclose(whole.reshape(-1), torch.cat(alone).view(-1), atol=1e-5)


@pytest.mark.parametrize(
    ("bodies", "is_pointwise", "code"),
    [
        (POINTWISE, True, "VG301"),
        (NOT_POINTWISE, False, "VG302"),
        (POINTWISE_BUT_NOT_EVIDENTLY, True, None),
        (NOT_POINTWISE_BUT_NOT_EVIDENTLY, False, None),
    ],
    ids=["pointwise", "not pointwise", "unclear and pointwise", "unclear and not pointwise"],
)
def test_kernels(workspace, bodies, is_pointwise, code):
    assert [body for body in bodies if behaves_pointwise(body) != is_pointwise] == []
    for number, body in enumerate(bodies):
        tagged = source(body, ", tags=(torch.Tag.pointwise,)")
        workspace.write({f"{number}/plain.py": source(body), f"{number}/tagged.py": tagged})
    found = {(bodies[int(f.partition("/")[0])], f.split()[1]) for f in workspace.found()}
    assert found == {(body, code) for body in bodies if code}


SPELLINGS = {
    "define and impl": """
        torch.library.define("a::op", "(Tensor x, float k=1.0) -> Tensor"{tags})  # HERE
        @torch.library.impl("a::op", "cpu")
        def kernel(x, k=1.0): return {result}
        @torch.library.register_fake("a::op")
        def _(x, k=1.0): return x.new_empty(x.shape)
    """,
    "library": """
        lib = torch.library.Library("a", "DEF")
        lib.define("op(Tensor x) -> Tensor"{tags})  # HERE
        def kernel(x): return {result}
        lib.impl("op", kernel, "CPU")
        lib.impl("op", lambda x: x.new_empty(x.shape), "Meta")
    """,
    "library with a key, and constants": """
        from torch.library import Library, impl
        NS = "a"
        ops = Library(NS, "FRAGMENT")
        ops.define(f"{{NS}}::op.scaled(Tensor x) " "-> Tensor"{tags})  # HERE
        cpu = Library(NS, "IMPL", "CPU")
        cpu.impl("op.scaled", lambda x: {result})
    """,
    "impl with a library": """
        from torch.library import Library, impl
        lib = Library("a", "DEF")
        lib.define("op(Tensor x) -> Tensor"{tags})  # HERE
        @impl(lib, "op", "CompositeExplicitAutograd")
        def kernel(x): return {result}
    """,
    "register_kernel": """
        torch.library.define("a::op", "(Tensor x) -> Tensor"{tags})  # HERE
        def kernel(x): return {result}
        torch.library.register_kernel("a::op", "cpu", kernel)
    """,
    "aliased decorator": """
        from torch.library import custom_op as declare
        @declare("a::op", mutates_args=[]{tags})  # HERE
        def op(x: "torch.Tensor") -> "torch.Tensor": return {result}
    """,
    "call": """
        def kernel(x: torch.Tensor) -> torch.Tensor: return {result}
        op = torch.library.custom_op("a::op", kernel, mutates_args=(){tags})  # HERE
    """,
    "two calls, inside a function": """
        def register():
            def kernel(x): return {result}
            schema = "(Tensor x) -> Tensor"
            return torch.library.custom_op("a::op", mutates_args=(), schema=schema{tags})(kernel)  # HERE
    """,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_declaration(workspace, spelling):
    template = "import torch\nTAGS = [torch.Tag.pointwise]\n" + dedent(SPELLINGS[spelling])
    cases = {
        "missing": ("", "x.sin()", "VG301"),
        "other_tag": (", tags=torch.Tag.pt2_compliant_tag", "x.sin()", "VG301"),
        "wrong": (", tags=TAGS", "x.cumsum(0)", "VG302"),
        "right": (", tags=torch.Tag.pointwise", "x.sin()", ""),
        "unreadable": (", tags=tags_of(torch)", "x.sin()", ""),
    }
    for name, (tags, result, code) in cases.items():
        workspace.write({f"{name}.py": template.format(tags=tags, result=result).replace("HERE", code)})
    assert workspace.found() == workspace.marked()


def test_kernel_in_another_file(workspace):
    workspace.write(
        {
            "pkg/__init__.py": "",
            "pkg/schema.py": """
                import torch
                lib = torch.library.Library("a", "DEF")
                lib.define("op(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])  # VG302
            """,
            "pkg/cpu.py": 'from . import maths, schema\nschema.lib.impl("op", maths.total, "CPU")',
            "pkg/maths.py": "def total(x):\n    return x.cumsum(0)",
        }
    )
    assert workspace.found() == workspace.marked()
    assert workspace.json()[0]["origin"]["filename"].endswith("maths.py")
    assert workspace.found("pkg/maths.py") == workspace.marked()


@pytest.mark.parametrize(
    "rest",
    [
        "def op(x: Tensor, y: Tensor) -> Tensor: return x.sin()",
        "def op(x: Tensor) -> Tensor: return x.clone()",
        "def op(x: Tensor, more: list[Tensor]) -> Tensor: return x.sin()",
        "def op(x: Tensor) -> Tensor: return op(x).sin()",
        "def op(x: Tensor) -> Tensor: return -x\n@op.register_kernel('cuda')\ndef _(x): return launch(x)",
    ],
    ids=["unused input", "copy", "list", "recursion", "second kernel"],
)
def test_no_tag_is_asked_for(workspace, rest):
    workspace.write({"a.py": f'{PRELUDE}@torch.library.custom_op("a::op", mutates_args=())\n{rest}'})
    assert workspace.found() == []


def test_no_tag_is_asked_for_where_custom_op_takes_none(workspace):
    workspace.write({"a.py": source(POINTWISE[0])})
    assert workspace.found("--torch-version=2.6") == []


def test_mutating_op_with_a_wrong_tag(workspace):
    declared = '@torch.library.custom_op("a::op", mutates_args={"x"}, tags=torch.Tag.pointwise)  # VG302'
    workspace.write({"a.py": f"{PRELUDE}{declared}\ndef op(x: Tensor) -> None: x.sub_(x.mean())"})
    assert workspace.found() == workspace.marked()
