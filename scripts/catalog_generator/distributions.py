"""Samples for `torch.distributions`, whose arguments are derived from the constraints that they declare."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributions
from torch.distributions import constraints

from catalog_generator.samples import (
    CONSTRUCTOR,
    Arguments,
    Operands,
    Sample,
    Source,
    function_sample,
    method_sample,
    unpack,
)

SIZE = 3
DRAWS = ("sample", "rsample")
OF_A_VALUE = ("log_prob", "cdf", "icdf")
# Each of these sets gives one parameter in several ways, of which a call uses one.
ALTERNATIVES = ({"probs", "logits"}, {"covariance_matrix", "precision_matrix", "scale_tril"})


def sources() -> Iterator[tuple[str, Source]]:
    for name in distributions.__all__:
        cls = getattr(distributions, name)
        if inspect.isclass(cls) and issubclass(cls, distributions.Distribution):
            spelling = f"torch.distributions.{name}"
            yield spelling, functools.partial(_constructions, spelling, cls)
            for method in (*DRAWS, *OF_A_VALUE, "entropy"):
                yield f"{spelling}.{method}", functools.partial(_calls, cls, method)
            yield f"{spelling}.kl_divergence", functools.partial(_divergences, cls)


def _constructions(spelling: str, cls: type) -> list[Sample]:
    return [function_sample(spelling, arguments) for arguments in _constructor_arguments(cls)]


def _calls(cls: type, method: str) -> Iterator[Sample]:
    for constructor in _constructor_arguments(cls):
        if method in OF_A_VALUE:
            value = cls(**constructor.kwargs).sample()
            yield method_sample(
                cls, constructor, method, Arguments(value.sigmoid() if method == "icdf" else value)
            )
        else:
            yield method_sample(cls, constructor, method, Arguments())


def _divergences(cls: type) -> Iterator[Sample]:
    """From a fixed distribution of the same class. torch picks the formula by class, as for a method."""
    for constructor in _constructor_arguments(cls):
        fixed = cls(**constructor.kwargs)

        def prepare(operands: Operands, fixed: Any = fixed) -> Callable[[], Any]:
            varied = cls(**unpack(operands, CONSTRUCTOR)[1])
            return functools.partial(distributions.kl_divergence, varied, fixed)

        yield Sample(constructor.operands(CONSTRUCTOR), prepare)


def _constructor_arguments(cls: type) -> Iterator[Arguments]:
    """Nothing for a distribution that is made from other distributions."""
    names = [name for name in inspect.signature(cls).parameters if name not in ("validate_args", "lims")]
    choices = next((sorted(group & set(names)) for group in ALTERNATIVES if group <= set(names)), [None])
    for choice in choices:
        values = {name: _value(cls, name) for name in names if name == choice or name not in choices}
        if values and all(value is not None for value in values.values()):
            yield Arguments(**values)
            for validate in (True, False):
                yield Arguments(**values, validate_args=validate)


def _value(cls: type, name: str) -> Any:
    undeclared = {
        "low": torch.zeros(SIZE),
        "high": torch.ones(SIZE),
        "temperature": torch.tensor(0.5),
        "df": torch.tensor(SIZE + 2.0),
        "dim": SIZE,
        "total_count": SIZE,
        "cov_factor": torch.rand(SIZE, 2),
        "covariance_matrix": torch.eye(SIZE) + 0.1,
        "precision_matrix": torch.eye(SIZE) + 0.1,
        "scale_tril": torch.eye(SIZE),
    }
    if name in undeclared:
        return undeclared[name]
    declared = cls.arg_constraints
    if not isinstance(declared, dict) or name not in declared or constraints.is_dependent(declared[name]):
        return None
    return distributions.transform_to(declared[name])(torch.rand(SIZE))
