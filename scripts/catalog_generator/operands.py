"""Tensors and arguments for the samples that are written here."""

from collections.abc import Callable

import torch

from catalog_generator.samples import Arguments

SHAPES = [(4,), (3, 4), (2, 3, 4)]


def real(*shape: int) -> torch.Tensor:
    return torch.rand(shape) * 0.8 + 0.1


def index(*shape: int) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel()).reshape(shape) % 3


def mask(*shape: int) -> torch.Tensor:
    return index(*shape) != 1


def each_shape(*makers: Callable[..., Arguments]) -> list[Arguments]:
    return [make(*shape) for make in makers for shape in SHAPES]


def pooled(rank: int, *args: object, **kwargs: object) -> list[Arguments]:
    return [Arguments(real(*lead, 2, *[4] * rank), *args, **kwargs) for lead in ((), (2,))]
