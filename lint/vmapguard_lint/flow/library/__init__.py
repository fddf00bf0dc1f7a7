"""What calls into Python's library, numpy and torch do. Importing a module here declares its models."""

import builtins
import math
import re
from functools import partial

from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.hierarchy import external_base
from vmapguard_lint.flow.library import (
    autograd,
    builtin_containers,
    builtin_functions,
    custom_ops,
    dataclass_fields,
    distributions,
    factories,
    flex_attention,
    functional_call,
    host,
    introspection,
    layers,
    managers,
    pytrees,
    stdlib,
    strings,
    tensor_members,
    tensors,
    transforms,
    unresolved,
)
from vmapguard_lint.flow.library.registry import MODELS
from vmapguard_lint.flow.library.transforms import apply_declared_wrapper
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Class, Either, External, Instance, Invocation, Native, Partial
from vmapguard_lint.flow.values import FALSE, NUMBER, Const, Dict, Plain, Seq, Tensor, Unknown, Value

__all__ = [
    "apply_declared_wrapper",
    "autograd",
    "builtin_containers",
    "builtin_functions",
    "dataclass_fields",
    "factories",
    "flex_attention",
    "functional_call",
    "introspection",
    "managers",
    "pytrees",
]

_PACKAGES = frozenset({"torch", "functorch", "numpy", "scipy", "jax", "math", "functools", "typing"})
_SPELLINGS = tuple(
    (re.compile(pattern), canonical)
    for pattern, canonical in (
        (r"torch\._vmap_internals\._?vmap", transforms.LEGACY_VMAP),
        (r"torch\.vmap", "torch.func.vmap"),
        (r"(?:functorch(?:\.experimental|\._src\.\w+)?|torch\._functorch\.\w+)\.(\w+)", r"torch.func.\1"),
        (r"torch\.nn\.(?:modules(?:\.[a-z_]+)?|parameter)\.([A-Z]\w+)", r"torch.nn.\1"),
        (r"torch\.distributions\.[a-z_]+\.([A-Z]\w+)", r"torch.distributions.\1"),
        (r"torch\.nn\.utils\.stateless\.functional_call", "torch.func.functional_call"),
        (r"torch\.autograd\.function\.Function", "torch.autograd.Function"),
        (r"torch\.(?:functional|_VF)\.(\w+)", r"torch.\1"),
        (r"(?:optree|torch\.utils\._(?:cxx_)?pytree)\.(\w+)", r"pytree.\1"),
    )
)
_CONSTANTS = {
    f"{package}.{name}" for package in ("math", "numpy", "torch") for name in ("pi", "e", "inf", "nan")
}


def is_modelled_package(path: str) -> bool:
    """Whether an import means this library, even in a project that is the library."""
    return path.partition(".")[0] in _PACKAGES


def builtin(name: str) -> Value | None:
    return External(f"builtins.{name}") if hasattr(builtins, name) else None


def external(m: Machine, name: str) -> Value:
    """Something outside the project, under the one name by which it is modelled."""
    if name in m.wrappers:
        return Native(partial(apply_declared_wrapper, m, name))
    if name in _CONSTANTS:
        return NUMBER
    if name in ("typing.TYPE_CHECKING", "typing_extensions.TYPE_CHECKING"):
        return FALSE
    if name.rpartition(".")[2] not in ("experimental", "_src"):
        for pattern, canonical in _SPELLINGS:
            if found := pattern.fullmatch(name):
                return External(found.expand(canonical))
    return External(name)


def exports(m: Machine, package: str, name: str) -> bool:
    """Whether `from package import *` brings in this name."""
    found = external(m, f"{package}.{name}")
    if package == "math":
        return hasattr(math, name)
    return isinstance(found, External) and (
        found.name in MODELS or m.catalog.spelling(found.name) is not None
    )


def likely(either: Either) -> list[Value]:
    """The options, less a legacy vmap that only stands in for the real one on an old torch."""
    has_vmap = External("torch.func.vmap") in either.options
    return [
        option for option in either.options if not (has_vmap and option == External(transforms.LEGACY_VMAP))
    ]


def call(m: Machine, name: str, given: Invocation) -> Value:
    if name in MODELS:
        return MODELS[name](m, given)
    package, _, last = name.rpartition(".")
    if package == "torch.nn" and last[:1].isupper():
        return layers.construct(m, name, given)
    if package == "torch.distributions" and last[:1].isupper():
        return distributions.construct(m, name, given)
    if name.startswith("torch.ops."):
        return custom_ops.call_by_name(m, name.removeprefix("torch.ops."), given)
    if package == "torch" and m.catalog.spelling(name) is None and m.catalog.overloads(f"aten::{last}"):
        return custom_ops.call_by_name(m, f"aten.{last}", given)
    if name.startswith("torch."):
        return tensors.call(m, name, given)
    return host.call(m, name, given) or stdlib.call(m, name, given)


def call_instance(m: Machine, instance: Instance, given: Invocation) -> Value:
    if layers.is_module(instance):
        return layers.call(m, instance, given)
    return unresolved.call(m, given.after(instance))


def member(m: Machine, owner: Value, name: str, spot: Spot) -> Value:
    """An attribute that the project's own code does not define."""
    found: Value | None = None
    match owner:
        case Tensor() | Unknown():
            return tensor_members.read(m, owner, name, spot)
        case Seq() | Dict() | Const() | Plain():
            found = strings.member(owner, name) or builtin_containers.member(owner, name, spot)
        case Class() if name == "apply":
            found = custom_ops.function_apply(m, owner)
        case Instance() if layers.is_module(owner):
            found = layers.member(m, owner, name, spot)
        case Instance() if distributions.is_distribution(owner):
            found = distributions.member(m, owner, name)
        case Instance() if host.is_generator(owner):
            found = Native(partial(host.draw_from, m, owner, name))
        case Instance() if (method := f"{external_base(owner)}.{name}") in MODELS:
            found = Partial(External(method), Invocation(spot, (owner,)))
    return found or m.unknown()
