"""Gathers real calls of aten overloads, from the forward and backward passes of the spellings' samples."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from catalog_generator import eager
from catalog_generator.samples import tensors_in
from catalog_generator.selection import Subject
from catalog_generator.trials import map_tensors
from pytest_vmapguard.dispatch import ops

MOST_PER_OP = 24
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

NamedArguments = dict[str, Any]


def calls_of(names: Collection[str], subjects: Iterable[Subject]) -> dict[str, list[NamedArguments]]:
    """For each of these overloads that the samples reach, calls that differ in a rank or an option."""
    recorder = _Recorder(names)
    for subject in subjects:
        # Only without autograd does a mode see a composite op whole.
        with contextlib.suppress(Exception), torch.inference_mode():
            eager.run(subject.sample, tracer=recorder)
        with contextlib.suppress(Exception):
            result, _ = eager.run(subject.sample, tracked=subject.baseline.differentiable)
            outputs = [output for output in tensors_in(result) if output.requires_grad]
            with recorder:
                torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    reached = {name: list(calls.values()) for name, calls in recorder.calls.items() if calls}
    found = {name: reached.get(name) or _borrowed(name, reached) for name in sorted(names)}
    return {name: calls for name, calls in found.items() if calls}


def _borrowed(name: str, reached: dict[str, list[NamedArguments]]) -> list[NamedArguments]:
    """The calls of an op's other overloads. Many fit, such as those of `randperm` once given a generator."""
    takes_generator = "generator" in str(ops.schema(name)).partition("(")[2]
    extra = {"generator": torch.Generator()} if takes_generator else {}
    siblings = [other for other in reached if other.partition(".")[0] == name.partition(".")[0]]
    return [call | extra for other in siblings for call in reached[other]]


class _Recorder(TorchDispatchMode):
    def __init__(self, names: Container[str]) -> None:
        super().__init__()
        self._names = names
        self.calls: dict[str, dict[tuple[object, ...], NamedArguments]] = defaultdict(dict)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.name() in self._names and len(calls := self.calls[op.name()]) < MOST_PER_OP:
            named = {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)}
            named |= kwargs
            outline = tuple(map(_outline, tree_leaves(named)))
            if outline not in calls and all(map(eager.is_ordinary, tensors_in(named))):
                calls[outline] = map_tensors(lambda tensor: tensor.detach().clone(), named)
        if op.namespace != "aten" or not ops.has_kernel(op.name(), _COMPOSITE.name):
            return op(*args, **kwargs)
        with self:
            return op._op_dk(_COMPOSITE, *args, **kwargs)


def _outline(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.dim(), value.dtype
    return value if isinstance(value, bool | str | None) else type(value)
