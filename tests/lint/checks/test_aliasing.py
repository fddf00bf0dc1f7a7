"""VG303. The short cases are also compiled, through Inductor's graph passes but without generating code."""

from textwrap import dedent

import pytest
import torch

OPS = """
import torch
from torch import Tensor
@torch.library.custom_op("aliasing::two", mutates_args=("a", "b"))
def two(a: Tensor, b: Tensor) -> None: a.add_(1); b.add_(10)
@torch.library.custom_op("aliasing::one", mutates_args=("a",))
def one(a: Tensor) -> None: a.add_(1)
@torch.library.custom_op("aliasing::add", mutates_args=("a",))
def add(a: Tensor, b: Tensor) -> None: a.add_(b)
@torch.library.custom_op("aliasing::many", mutates_args=("xs",))
def many(xs: list[Tensor]) -> None: torch._foreach_add_(xs, 1)
"""
FAULTY = [
    "two(x.detach()[0], x[1])",
    "two(x[0], b=x[1].detach())",
    "two(x.detach()[0], x.detach()[1])",
    "torch.ops.aliasing.two(x.data[0], x[1])",
    "a, b = x.chunk(2); two(a.detach(), b)",
    "many([x.detach().view(-1)[:4], x[1]])",
    "y = x * 2; two(y.detach()[0], y.t()[1]); return y",
    "old = x[0].clone(); one(x[0]); return x[0] - old",
    "old = torch.clone(x[1].detach()); one(x); return old.sum()",
    "old = x[0].clone(); one(x[0]); x[1].copy_(old)",
]
CLEAN = [
    "two(x[0], x[1])",
    "two(x[:2], x[1:])",
    "d = x.detach(); two(d[0], d[1])",
    "one(x.detach()[0]); return x + 1",
    "add(x[0], x.detach()[1])",
    "one(x[0]); one(x.detach()[1])",
    "old = x[0].clone(); one(x[0]); return old",
    "one(x[0]); new = x[0].clone(); return new + 1",
]


def clones_or_differs(function, monkeypatch):
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx, config
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.virtualized import V

    cloned, decompose = [], post_grad.decompose_auto_functionalized

    def noting_clones(graph):
        cloned.extend(node for node in graph.nodes if node.meta.get("only_clone_these_tensors"))
        decompose(graph)

    def passes_only(graph, inputs, **_):
        post_grad.view_to_reshape(graph)
        with torch.no_grad(), V.set_fake_mode(compile_fx.fake_tensor_prop(graph, inputs)):
            post_grad.post_grad_passes(graph, is_inference=True)
        return make_boxed_func(graph.forward)

    eager, compiled = torch.arange(16.0).view(4, 4).clone(), torch.arange(16.0).view(4, 4).clone()
    function(eager)
    torch.compiler.reset()
    with monkeypatch.context() as patch, config.patch(force_disable_caches=True):
        patch.setattr(post_grad, "decompose_auto_functionalized", noting_clones)
        torch.compile(function, backend=lambda *given: compile_fx.compile_fx(*given, passes_only))(compiled)
    return bool(cloned) or not torch.equal(eager, compiled)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="the cases were chosen for torch 2.9 and newer")
def test_labels_hold_for_the_real_compiler(monkeypatch):
    names = {}
    exec(OPS, names)
    faulty = []
    for body in FAULTY + CLEAN:
        exec(f"def step(x): {body}", names)
        faulty += [body] if clones_or_differs(names["step"], monkeypatch) else []
    assert faulty == FAULTY


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the cases were chosen for torch 2.9 and newer")
def test_write_is_lost_without_inductor_too():
    names = {}
    exec(f"{OPS}def step(x): {FAULTY[0]}", names)
    x = torch.zeros(2)
    torch.compiler.reset()
    torch.compile(names["step"], backend="aot_eager")(x)
    assert x.tolist() != [1, 10]


def test_short_cases(workspace):
    marks = [*((body, "  # VG303") for body in FAULTY), *((body, "") for body in CLEAN)]
    steps = (f"@torch.compile\ndef step(x): {body}{mark}\n" for body, mark in marks)
    workspace.write({"a.py": OPS + "".join(steps)})
    assert workspace.found() == workspace.marked()


def test_ways_into_the_compiler(workspace):
    code = """
        import functools, re
        import torch as th
        from torch import compile as jit
        from ops import one, two

        def called(x): two(x.detach()[0], x[1])  # VG303
        fast = th.compile(called, fullgraph=True)
        also = jit(lambda x: two(x.data[0], x[1]))  # VG303

        def helper(a, b): two(a.detach(), b)  # VG303
        @functools.partial(th.compile, backend="aot_eager")
        def through_helper(x): helper(x[0], b=x[1])

        def head(x): return x.detach()[0]
        @th.compile
        def view_from_helper(x): two(head(x), x[1])  # VG303

        class Cache(th.nn.Module):
            def forward(self, i: int):
                self.store(i)
            def store(self, i: int):
                two(self.kv.detach()[i], self.kv[i + 1])  # VG303
        model = Cache()
        model.compile()

        def never_compiled(x): two(x.detach()[0], x[1])
        re.compile(never_compiled)
        @th.compile(backend="eager")
        def not_functionalized(x): two(x.detach()[0], x[1])
        @th.compiler.disable
        def outside(x): two(x.detach()[0], x[1])
        @th.compile
        def calls_outside(x): outside(x)
    """
    workspace.write({"ops.py": OPS, "a.py": code})
    assert workspace.found() == workspace.marked()


def test_tensors_that_share_no_memory(workspace):
    code = """
        @torch.compile
        def step(x, y, named, listed: list[Tensor], rows, pair, *rest):
            two(x.detach(), y)
            two(x.detach()[0].clone(), x[1])
            two(x[rows].detach(), x[1])
            two(named["k"].detach(), named["v"])
            two(listed[0].detach(), listed[1])
            two(rest[0].detach(), rest[1])
            both = [x, y]
            two(both[0].detach(), both[1])
            old = y[0].clone()
            one(x[0])
            whole = x.clone()
            one(x)
            copy = x[0].clone()
            one(copy)
            return old + whole + copy

        @torch.compile
        def other_branch(x, flag):
            old = x[0].clone()
            if flag:
                one(x[0])
                return x
            return old + 1
    """
    workspace.write({"a.py": OPS + dedent(code)})
    assert workspace.found() == []
