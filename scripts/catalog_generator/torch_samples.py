"""Samples from the tables with which torch tests itself, `op_db` and `module_db`."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from catalog_generator.samples import Arguments, Sample, function_sample, module_sample, resolve

Source = Callable[[], Iterable[Sample]]

MOST_PER_ENTRY = 400
OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "true_divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "pow": "pow", "matmul": "matmul", "neg": "neg", "positive": "pos", "abs": "abs",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "invert",
    "bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift",
    "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge",
}  # fmt: skip
# These entries reorder the arguments in a wrapper, or sample a case that has no use outside torch's tests.
SKIPPED = {"where", "einsum", "polygamma", "special.polygamma", "__getitem__", "resize_", "resize_as_"}


def sources() -> Iterator[tuple[str, Source]]:
    entries = defaultdict(list)
    for info in op_db:
        if info.name not in SKIPPED:
            for name in (info.name, *(alias.name for alias in info.aliases)):
                entries[name].append(info)
    for name, infos in entries.items():
        for spelling in _spellings(name, entries):
            for info in infos:
                yield spelling, functools.partial(_function_samples, spelling, info)
    for info in module_db:
        name = f"torch.nn.{info.module_cls.__name__}"
        if resolve(name) is info.module_cls:
            for training in (True, False):
                yield name, functools.partial(_module_samples, info, training)


def _spellings(name: str, tested: Iterable[str]) -> Iterator[str]:
    """The public names that may take the samples of an entry. Samples that do not fit are dropped later."""
    last = name.rpartition(".")[2]
    names = [f"torch.{name}"]
    if last == name or last not in tested:
        names += [f"torch.{last}", f"torch.Tensor.{last}"]
    if f"nn.functional.{last}" not in tested:
        names.append(f"torch.nn.functional.{last}")
    names += [f"{plain}_" for plain in names]
    if name in OPERATORS:
        forms = (f"__{prefix}{OPERATORS[name]}__" for prefix in ("", "i", "r"))
        names += [f"torch.Tensor.{form}" for form in forms if form not in tested]
    return (spelling for spelling in dict.fromkeys(names) if is_public(spelling))


def is_public(spelling: str) -> bool:
    last = spelling.rpartition(".")[2]
    target = resolve(spelling)
    is_operator = last.startswith("__") and spelling.startswith("torch.Tensor.")
    usable = callable(target) or hasattr(target, "__get__")
    return usable and (is_operator or not last.startswith("_"))


def _function_samples(spelling: str, info: Any) -> list[Sample]:
    return [function_sample(spelling, arguments) for arguments in _arguments(info)]


def _arguments(info: Any) -> Iterator[Arguments]:
    supported = info.supported_dtypes("cpu")
    for dtype in (torch.float32, torch.int64, torch.complex64):
        if dtype in supported:
            for sample in itertools.islice(info.sample_inputs("cpu", dtype), MOST_PER_ENTRY):
                yield Arguments(sample.input, *sample.args, **sample.kwargs)
            return


def _module_samples(info: Any, training: bool) -> Iterator[Sample]:
    inputs = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=training
    )
    for entry in inputs:
        if entry.forward_input is not None:
            constructor, forward = entry.constructor_input, entry.forward_input
            yield module_sample(
                info.module_cls,
                Arguments(*constructor.args, **constructor.kwargs),
                Arguments(*forward.args, **forward.kwargs),
                training,
            )
