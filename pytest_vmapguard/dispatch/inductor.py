"""Compiles as Inductor does up to code generation, and reads which bases it would clone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch._dynamo
from functorch.compile import make_boxed_func  # type: ignore[import-untyped]
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import remove_from_cache
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

_UNLIMITED = 1 << 20


@dataclass(frozen=True)
class Clone:
    op: str
    arguments: tuple[str, ...]
    """The mutated arguments that are views of the cloned base."""
    shape: tuple[int, ...]
    bytes: int


@dataclass
class Compilation:
    """A backend for `torch.compile` that runs the optimised graph as it is, so it needs no C++ compiler."""

    mutating_ops: list[str] = field(default_factory=list)
    clones: list[Clone] = field(default_factory=list)
    """One for each time that a graph ran and cloned."""

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        functionalize = aot_autograd(
            fw_compiler=partial(self._optimise, is_inference=False),
            inference_compiler=partial(self._optimise, is_inference=True),
            keep_inference_input_mutations=True,
        )
        with ExitStack() as stack:

            def backend(graph: GraphModule, inputs: list[Any]) -> Any:
                # Else the graph would count towards the recompile limit of the user's own torch.compile.
                stack.callback(remove_from_cache, InstructionTranslator.current_tx().f_code)
                return functionalize(graph, inputs)

            stack.enter_context(_settings())
            compiled = torch.compile(fn, backend=backend, dynamic=False)
            # The stance reaches the functions that carry a torch.compile of their own.
            with torch.compiler.set_stance("default", force_backend=backend):
                return compiled(*args, **kwargs)

    def _optimise(self, graph: GraphModule, inputs: list[Any], is_inference: bool) -> Any:
        # The passes erase these nodes once they have noted in their `meta` what to clone.
        functionalized = torch.ops.higher_order.auto_functionalized_v2
        calls = [(node, list(_bases(node))) for node in graph.graph.nodes if node.target is functionalized]
        self.mutating_ops += [node.args[0].name() for node, _ in calls]
        fake_mode = detect_fake_mode(inputs)
        with V.set_fake_mode(fake_mode):
            post_grad_passes(graph, is_inference)
        clones = [
            bases[index] for node, bases in calls for index in node.meta.get("only_clone_these_tensors", ())
        ]

        def run(*args: Any) -> Any:
            self.clones += clones
            return graph(*args)

        return make_boxed_func(run)


def _bases(node: Node) -> Iterator[Clone]:
    op: Any = node.args[0]
    kwargs: Any = node.kwargs
    suffix = "_base_index"
    for index, base in enumerate(kwargs["_all_bases"]):
        names = [
            key[1 : -len(suffix)] for key, value in kwargs.items() if key.endswith(suffix) and value == index
        ]
        value = base.meta["val"]
        yield Clone(op.name(), tuple(names), tuple(value.shape), int(value.numel()) * value.element_size())


@contextmanager
def _settings() -> Iterator[None]:
    limit = "recompile_limit" if hasattr(torch._dynamo.config, "recompile_limit") else "cache_size_limit"
    with (
        torch._dynamo.config.patch({limit: _UNLIMITED, "suppress_errors": False}),
        torch._inductor.config.patch(enable_auto_functionalized_v2=True),
    ):
        yield
