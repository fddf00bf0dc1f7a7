"""One call of an op under vmap, as a rule sees it, and the kernel that hands it to the rule."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.dispatch import batch_rules
from pytest_vmapguard.dispatch.batch_rules import Signature
from pytest_vmapguard.dispatch.ops import OpOverload
from pytest_vmapguard.dispatch.patching import hidden_from_compile
from pytest_vmapguard.dispatch.probes import record_loop


class Unsupported(Exception):
    """The rule cannot promise the loop's result for these arguments, so the loop has to run."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


@dataclass(slots=True)
class Call:
    """The arguments by their names in the schema. Those named in `batched` have the batch as dim 0.

    The tensors of a list `hx` are named `hx[0]`, `hx[1]` and so on.
    """

    op: OpOverload
    signature: Signature
    level: int
    size: int
    arguments: dict[str, Any]
    batched: frozenset[str]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def device(self) -> torch.device:
        """Where the op runs. A GPU's ops take 0-dim CPU tensors too."""
        devices = [tensor.device for tensor in self.tensors().values()]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def writes(self, name: str) -> bool:
        return name.partition("[")[0] in self.signature.mutated

    def shape(self, name: str) -> torch.Size:
        """The shape of one sample of the argument."""
        shape: torch.Size = self[name].shape
        return shape[1:] if name in self.batched else shape

    def rank(self, name: str) -> int:
        return len(self.shape(name))

    def dim(self, name: str, dim: int) -> int:
        """Where a sample's `dim` lies in the stacked argument."""
        rank = self.rank(name)
        require(-rank <= dim < rank)
        return dim % rank + 1

    def stacked(self, name: str) -> Tensor:
        """The argument with the batch as dim 0, repeated (as a view) if it is not batched."""
        tensor: Tensor = self[name]
        return tensor if name in self.batched else tensor.expand(self.size, *tensor.shape)

    def at_rank(self, name: str, rank: int) -> Tensor:
        """The stacked argument, with dims put in after the batch so that a sample has at least `rank`."""
        missing = rank - self.rank(name)
        return self.stacked(name)[(slice(None), *[None] * missing)] if missing > 0 else self.stacked(name)

    def flat(self, name: str) -> Tensor:
        """The stacked argument, with each sample flattened."""
        return self.stacked(name).reshape(self.size, self.shape(name).numel())

    def folded(self, name: str) -> Tensor:
        """The stacked argument, with the batch merged into a sample's first dim."""
        stacked = self.stacked(name)
        if is_channels_last(stacked):
            # Kernels hand this layout on to their outputs, so a copy must keep it.
            return stacked.movedim(2, -1).flatten(0, 1).movedim(-1, 1)
        return stacked.flatten(0, 1)

    def unfold(self, output: Tensor) -> Tensor:
        """Take the batch out of dim 0 again."""
        return torch.unflatten(output, 0, (self.size, output.shape[0] // self.size))

    def replaced(self, /, **changes: Any) -> "Call":
        """The same call with some arguments replaced, each as batched or not as it was."""
        return replace(self, arguments=self.arguments | changes)

    def with_batched(self, /, **tensors: Tensor) -> "Call":
        """The same call with some arguments replaced by batches, which may be of another size."""
        size = next(iter(tensors.values())).shape[0]
        return replace(
            self, size=size, arguments=self.arguments | tensors, batched=self.batched.union(tensors)
        )

    def keywords(self, /, **changes: Any) -> dict[str, Any]:
        """The arguments as the op takes them, with some replaced."""
        keywords = self.arguments | changes
        for name in self.signature.tensor_lists:
            if keywords[name] is not None:
                keywords[name] = [keywords.pop(f"{name}[{i}]") for i in range(len(keywords[name]))]
        return keywords

    def run(self, /, **changes: Any) -> Any:
        """Call the op itself, with some arguments replaced."""
        return self.op(**self.keywords(**changes))

    def run_first_sample(self) -> Any:
        """Call the op on one sample, and change nothing."""
        sample = {name: self[name][0] for name in self.batched}
        return self.run(**{name: row.clone() if self.writes(name) else row for name, row in sample.items()})


Rule = Callable[[Call], Any]
"""Returns the op's outputs with the batch as dim 0, or raises `Unsupported` before it changes anything."""


def map_outputs(function: Callable[..., Any], *results: Any) -> Any:
    """Apply `function` to the corresponding tensors of one or more results of an op."""
    first = results[0]
    if isinstance(first, Tensor):
        return function(*results)
    if isinstance(first, tuple | list):
        mapped = [map_outputs(function, *outputs) for outputs in zip(*results, strict=True)]
        return mapped if isinstance(first, list) else tuple(mapped)
    return first


def kernel_for(op: OpOverload, rule: Rule) -> Callable[..., Any]:
    """The function to register with the dispatcher, so that `rule` batches `op`."""
    signature = Signature.of(op)

    @hidden_from_compile
    def kernel(*args: Any, **kwargs: Any) -> Any:
        call = _unwrap(op, signature, args, kwargs)
        if not call.batched:
            return batch_rules.call_below_vmap(op, args, kwargs)
        if not signature.mutated <= call.batched:
            _refuse_shared_target(call)
        try:
            result = rule(call)
        except Unsupported:
            result = NotImplemented
        # Outside the handler, so that an error of the loop does not come with the rule's attached.
        if result is NotImplemented:
            started = time.perf_counter()
            result = _loop(call)
            record_loop(op, args, kwargs, started)
        if signature.in_place:
            return args[0]
        return map_outputs(lambda output: batch_rules.wrap(_as_if_stacked(output), 0, call.level), result)

    return kernel


def _unwrap(op: OpOverload, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    level = batch_rules.current_level()
    arguments = signature.defaults | dict(zip(signature.names, args, strict=False)) | kwargs
    for name in signature.tensor_lists:
        arguments |= {f"{name}[{i}]": item for i, item in enumerate(arguments[name] or ())}
    batched, size = [], 0
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            tensor, dim = batch_rules.unwrap(value, level)
            arguments[name] = tensor = batch_rules.without_overrides(tensor)
            if dim is not None:
                arguments[name] = tensor.movedim(dim, 0) if dim else tensor
                size = tensor.shape[dim]
                batched.append(name)
    return Call(op, signature, level, size, arguments, frozenset(batched))


def _as_if_stacked(output: Tensor) -> Tensor:
    """The loop stacks its results, and code after it may rely on that layout, as `view` does."""
    output = output.resolve_conj()
    return (
        output.movedim(2, -1).contiguous().movedim(-1, 2) if is_channels_last(output) else output.contiguous()
    )


def is_channels_last(stacked: Tensor) -> bool:
    """Whether each sample is a batch of images or volumes in that memory format, and in no other."""
    if stacked.dim() not in (5, 6) or stacked.is_contiguous() or stacked.shape[0] == 0:
        return False
    return stacked[0].movedim(1, -1).is_contiguous() and not stacked[0].is_contiguous()


def _refuse_shared_target(call: Call) -> None:
    for name in call.tensors():
        if call.writes(name) and name not in call.batched:
            raise RuntimeError(
                f"vmap: {call.op.name()}({name}, *extra_args) is not possible because it writes to `{name}`, "
                "which is not being vmapped over, while another argument is. Use an out-of-place operator."
            )


def _loop(call: Call) -> Any:
    """Do what torch's fallback does, which cannot be reached once an op has a rule."""
    name = call.op.name()
    if not batch_rules.is_fallback_enabled():
        raise RuntimeError(f"{name} hit the vmap fallback which is currently disabled")
    if call.size == 0:
        raise RuntimeError(f"{name}: The fallback path does not support vmap over dims of size 0.")
    # The views that `unbind` makes are cheaper, but autograd forbids writing to them.
    samples = {each: call[each] if call.signature.mutated else call[each].unbind() for each in call.batched}
    results = [call.run(**{each: rows[i] for each, rows in samples.items()}) for i in range(call.size)]
    return None if call.signature.in_place else map_outputs(lambda *rows: torch.stack(rows), *results)
