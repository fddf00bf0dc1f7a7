"""The parameters of a spelling: from Python's signature, or for a builtin from its ops' schemas."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from catalog_generator.samples import resolve
from pytest_vmapguard.catalog.facts import Signature


class Parameter(NamedTuple):
    name: str
    keyword_only: bool
    default: Any


def signatures_of(name: str) -> tuple[Signature, Signature]:
    """The signature of the call, and that of the constructor for a module or a distribution's method."""
    target, owner = resolve(name), resolve(name.rpartition(".")[0])
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        return _merge([_from_python(target.forward)[1:]]), _merge([_constructor(target)])
    if isinstance(owner, type) and owner is not torch.Tensor:
        return _merge([_from_python(target)[1:]]), _merge([_constructor(owner)])
    overloads = [_from_python(target)]
    if not overloads[0]:
        overloads = _from_schemas(getattr(target, "__name__", ""), is_method=owner is torch.Tensor)
    if not overloads and owner is torch.Tensor:
        return Signature(("self", "other", "value")), Signature()
    return _merge(overloads), Signature()


def with_keywords(signature: Signature, keys: Iterable[int | str]) -> Signature:
    """Adds the keywords that samples pass and that the signature hides in `**kwargs`."""
    positional = {name for names in signature.positional for name in names.split("|")}
    keywords = {key for key in keys if isinstance(key, str) and key not in positional}
    return replace(signature, keywords=tuple(sorted(keywords.union(signature.keywords))))


def _constructor(cls: type) -> list[Parameter]:
    """A class that passes `*args` on, as GRU does, has its base's parameters."""
    if issubclass(cls, torch.nn.RNNBase):
        return [parameter for parameter in _from_python(torch.nn.RNNBase) if parameter.name != "mode"]
    return _from_python(cls)


def _from_python(target: Any) -> list[Parameter]:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [Parameter(p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in named]


def _from_schemas(name: str, is_method: bool) -> list[list[Parameter]]:
    overloads = []
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        full_name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        arguments = schema.arguments
        if not torch._C._dispatch_has_kernel(full_name) or any(argument.is_out for argument in arguments):
            continue
        if is_method:
            arguments = sorted(arguments, key=lambda argument: argument.name != "self")
        renamed = {} if is_method else {"self": "input"}
        overloads.append(
            [Parameter(renamed.get(a.name, a.name), a.kwarg_only, a.default_value) for a in arguments]
        )
    return overloads


def _merge(overloads: list[list[Parameter]]) -> Signature:
    positions: dict[int, set[str]] = {}
    for overload in overloads:
        for index, parameter in enumerate(p for p in overload if not p.keyword_only):
            positions.setdefault(index, set()).add(parameter.name)
    positional = tuple(_distinct(["|".join(sorted(names)) for names in positions.values()]))
    parameters = [parameter for overload in overloads for parameter in overload]
    keywords = {p.name for p in parameters if p.keyword_only}.difference(*positions.values())
    plain = {p.name: p.default for p in parameters if _is_plain(p.default)}
    defaults = {name: plain[name] for name in (*positional, *keywords) if name in plain}
    return Signature(positional, tuple(sorted(keywords)), defaults)


def _distinct(names: list[str]) -> list[str]:
    return [f"{name}|#{index}" if name in names[:index] else name for index, name in enumerate(names)]


def _is_plain(default: Any) -> bool:
    return type(default) in (bool, int, str) or (type(default) is float and math.isfinite(default))
