"""Code as libraries write it: over several modules, with no caller in view and unknown arguments."""

from textwrap import dedent

import pytest

HEAD = "import torch\nfrom torch import nn\nfrom torch.func import functional_call, grad, vmap\n"

UNCALLED = {
    "function": """
        def run(xs, scale):
            def one(x, scale):
                if scale > 0:
                    return x / x.sum().item()  # VG102
                return x
            return vmap(one, in_dims=(0, None))(xs, scale)
    """,
    "method that __init__ maps": """
        class Model(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.linear = nn.Linear(width, width)
                self.mapped = vmap(self.one)

            def one(self, x):
                return x if self.linear(x).sum() > 0 else -x  # VG101
    """,
    "methods that subclasses fill in": """
        import abc

        class Operator(abc.ABC):
            @abc.abstractmethod
            def on_vector(self, vector):
                'Apply it.'

            def on_row(self, row): ...

            def on_matrix(self, matrix):
                return vmap(self.on_vector)(matrix), vmap(lambda row: self.on_row(row))(matrix)
    """,
    "score_mod, which loops only if it is not compiled": """
        from torch.nn.attention.flex_attention import flex_attention

        def eager(q):
            return flex_attention(q, q, q, lambda score, b, h, i, j: (score + 1).clamp_(0, 1))  # VG201

        def fused(q):
            return torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: (score + 1).clamp_(0, 1))
    """,
    "decorated function": """
        @vmap
        def clip(x, other: torch.Tensor, limit):
            if limit > 0:
                assert other.min() >= 0  # VG101
            return x[x > 0]  # VG103
    """,
    "closure that is returned": """
        def make_step(rate):
            def step(states):
                return vmap(lambda s: s * float(s[0]))(states)  # VG102
            return step
    """,
    "star arguments": """
        def run(*args):
            return vmap(lambda w, x: x * w.item() * x[0].item(), (None, 0))(*args)  # VG102
    """,
    "unknown shared argument as a target": """
        def update(weight, xs):
            return vmap(lambda w, x: w.clone().add_(x), (None, 0))(weight, xs)  # VG104
    """,
    "annotated number that is mapped": """
        def advance(states, dt: float):
            return vmap(torch.mul)(states, dt)  # VG108
    """,
    "annotated module": """
        def predict(model: nn.Module, xs):
            return vmap(lambda x: model(x).argmax().item())(xs)  # VG102
    """,
    "argument that may be a dict": """
        def norms(trees):
            def one(tree):
                if not tree or any(name == "skip" or name.startswith("_") for name in tree):
                    return torch.zeros(())
                return sum(leaf.sum() for leaf in tree.values())
            return vmap(one)(trees)
    """,
    "unknown function": """
        def run(model, xs):
            return vmap(lambda x: x if model(x).ok else -x)(xs)
    """,
    "unknown in_dims": """
        def run(a, b, in_dims):
            return vmap(lambda a, b: a * b.item(), in_dims)(a, b)
    """,
    "unknown randomness": """
        def run(xs, randomness="error"):
            return vmap(lambda x: x + torch.rand(()), randomness=randomness)(xs)
    """,
    "unknown mode": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())
                self.mask = None

            def per_sample(self, xs):
                return vmap(lambda x, mask: self.body(x) * mask)(xs, self.mask)
    """,
    "unknown container as a target": """
        def run(xs, cache):
            def one(x):
                cache[0] = x
                return x
            return vmap(one)(xs)
    """,
    "flag that every caller turns off": """
        def run(xs, check):
            return vmap(lambda x: x * x[0].item() if check else x)(xs)

        def main():
            return run(torch.ones(2, 2), check=False)
    """,
    "jax": """
        import jax
        from jax import vmap

        def run(xs):
            return jax.vmap(lambda x: x if x > 0 else -x)(xs), vmap(lambda x: float(x))(xs)
    """,
    "expected error": """
        import pytest

        def test_it():
            with pytest.raises(RuntimeError):
                vmap(lambda x: x.item())(torch.ones(2))
    """,
    "error that is only reworded": """
        def run(xs):
            try:
                return vmap(lambda x: x * x.item())(xs)  # VG102
            except RuntimeError as error:
                raise ValueError("cannot map") from error
    """,
    "score_mod": """
        from torch.nn.attention.flex_attention import flex_attention

        def attend(q, k, v):
            def causal(score, b, h, q_idx, kv_idx):
                return score if q_idx >= kv_idx else score - 1e9  # VG101
            return torch.compile(flex_attention)(q, k, v, score_mod=causal)
    """,
}
FAULT = "def f(x):\n    return x * x.item()  # VG102\n"
PROJECTS = {
    "src layout with relative imports": {
        "src/lib/__init__.py": "",
        "src/lib/core/__init__.py": "from .maths import *\n",
        "src/lib/core/maths.py": FAULT,
        "src/lib/api.py": "import torch\nfrom . import core\n\nmapped = torch.vmap(core.f)\n",
    },
    "wrapper that decorates a function in another module": {
        "batching.py": """
            import torch

            def batched(fn):
                def wrapper(*args):
                    return torch.vmap(fn)(*args)
                return wrapper
        """,
        "model.py": f"from batching import batched\n\n@batched\n{FAULT}",
    },
    "base class in another module": {
        "base.py": """
            import torch

            class Base:
                def run(self, xs):
                    return torch.vmap(self.one)(xs)
        """,
        "child.py": """
            import base

            class Child(base.Base):
                def one(self, x):
                    return x.nonzero()  # VG103

            def main(xs):
                return Child().run(xs)
        """,
    },
    "class that is imported only for annotations": {
        "model.py": "class Model:\n    def one(self, x):\n        return x.nonzero()  # VG103\n",
        "run.py": """
            from __future__ import annotations
            from typing import TYPE_CHECKING
            import torch

            if TYPE_CHECKING:
                from model import Model

            def run(model: Model, xs):
                return torch.vmap(model.one)(xs)
        """,
    },
    "import cycle": {
        "a.py": f"import torch\nimport b\nfrom b import g\n\n{FAULT}\nmapped = torch.vmap(g)\n",
        "b.py": "from a import f, missing\nimport a\n\ndef g(x):\n    return a.f(missing(x) + f(x))\n",
    },
    "rule for an aten op": {
        "rules.py": 'import torch\n\ntorch.library.register_vmap("aten::histc", print)\n',
        "run.py": "import torch\n\ntorch.vmap(torch.histc)(torch.ones(2, 2))\n",
    },
    "pytree registered in another module": {
        "fit.py": "import dataclasses\n\n@dataclasses.dataclass\nclass Fit:\n    mean: object\n",
        "trees.py": "import torch\nfrom fit import Fit\n\ntorch.export.register_dataclass(Fit)\n",
        "run.py": "import torch\nfrom fit import Fit\n\ntorch.vmap(lambda x: Fit(x))(torch.ones(2))\n",
    },
}


@pytest.mark.parametrize("source", UNCALLED.values(), ids=UNCALLED)
def test_code_that_nothing_calls(workspace, source):
    workspace.write({"lib.py": HEAD + dedent(source)})

    assert workspace.found() == workspace.marked()


@pytest.mark.parametrize("files", PROJECTS.values(), ids=PROJECTS)
def test_projects(workspace, files):
    workspace.write(files)

    assert workspace.found() == workspace.marked()


@pytest.mark.parametrize(
    "use",
    [
        "def run(xs):\n    return batched(f)(xs)",
        "def run(xs):\n    return batched(f, xs)",
        "def run(xs):\n    return batched(lambda k, x: f(x) * k.item(), (None, 0))(2, xs)",
        "g = batched(in_dims=(0,))(f)",
    ],
)
@pytest.mark.parametrize("home", ["own", "installed"])
def test_a_wrapper_that_cannot_be_inferred_can_be_declared(workspace, home, use):
    workspace.write({"own.py": "def batched(fn, *args):\n    return globals()['helper'](fn)\n"})
    workspace.write({"lib.py": f"from {home} import batched\n\n{FAULT}\n{use}\n"})
    assert workspace.found() == []

    workspace.configure(f'wrappers = ["{home}.batched"]')

    assert workspace.found() == workspace.marked()


def test_a_finding_tells_the_way_from_the_vmap_and_what_is_batched(workspace):
    source = """
        import torch

        def g(y):
            return y.item()

        def f(x):
            return g(x * 2)

        torch.vmap(f)(torch.ones(3))
    """
    workspace.write({"lib.py": source})

    output = workspace.lint().out

    assert output.index("lib.py:10:1: vmap maps `f`") < output.index("lib.py:8:12: calls `g`")
    assert "lib.py:7:7: `x` is batched" in output


def test_coverage_says_why_a_site_was_not_analysed(workspace):
    source = """
        def followed(xs):
            return vmap(torch.sin)(xs)

        def unresolved(fn, xs):
            return vmap(fn)(xs)

        def computed(xs, dims):
            return vmap(torch.sin, dims)(xs)

        def dead(xs):
            if False:
                return vmap(torch.sin)(xs)
    """
    workspace.write({"lib.py": HEAD + dedent(source)})

    lines = workspace.lint("--show-coverage").out.splitlines()

    assert [line.partition(": ")[2] for line in lines[:4]] == [
        "vmap analysed: followed into `torch.sin`",
        "vmap not analysed: the function that it is given cannot be resolved",
        "vmap not analysed: its `in_dims` is computed at run time",
        "vmap not analysed: no path that was followed reaches it",
    ]
