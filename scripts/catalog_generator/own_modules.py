"""Samples for the modules, and the settings of modules, that `module_db` lacks."""

import functools
import itertools
from collections.abc import Callable, Iterator

from torch import nn

from catalog_generator.operands import SHAPES, index, pooled, real
from catalog_generator.samples import Arguments as A
from catalog_generator.samples import Sample, Source, module_sample, resolve


def _dropout_module(*shapes: tuple[int, ...]) -> list[tuple[A, A]]:
    return [(A(*p), A(real(*shape))) for p in ((), (0.2,), (0.0,)) for shape in shapes]


def _unpool(rank: int) -> list[tuple[A, A]]:
    pool = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True)
    return [(A(2), A(*pool(*arguments.args))) for arguments in pooled(rank)]


def _global_pool(rank: int) -> list[tuple[A, A]]:
    return [(A(size), arguments) for size in (1, (1,) * rank) for arguments in pooled(rank)]


def _recurrent() -> list[tuple[A, A]]:
    return [(A(3, 4, *layers), A(real(*shape))) for layers in ((), (2,)) for shape in ((2, 3), (2, 2, 3))]


def _transformer(inputs: int, constructor: Callable[[float], A]) -> list[tuple[A, A]]:
    shapes = ((3, 4), (3, 2, 4))
    return [
        (constructor(p), A(*(real(*shape) for _ in range(inputs)))) for p in (0.0, 0.1) for shape in shapes
    ]


# Each sample is the arguments of the constructor and those of the call.
MODULES: dict[str, Callable[[], list[tuple[A, A]]]] = {
    "Dropout AlphaDropout": lambda: _dropout_module((4,), (3, 4)),
    "Dropout1d": lambda: _dropout_module((3, 4), (2, 3, 4)),
    "Dropout2d FeatureAlphaDropout": lambda: _dropout_module((2, 2, 3, 4), (1, 2, 3, 4)),
    "Dropout3d": lambda: _dropout_module((2, 2, 3, 4), (1, 2, 2, 3, 4)),
    "Identity Flatten Hardsigmoid RReLU": lambda: [(A(), A(real(3, 4))), (A(), A(real(2, 3, 4)))],
    "CosineSimilarity PairwiseDistance": lambda: [(A(), A(real(3, 4), real(3, 4)))],
    "TripletMarginLoss TripletMarginWithDistanceLoss": lambda: [(A(), A(real(3, 4), real(3, 4), real(3, 4)))],
    "ChannelShuffle PixelShuffle PixelUnshuffle Unfold": lambda: [(A(2), A(real(1, 4, 4, 4)))],
    "Fold": lambda: [(A(3, 2), A(real(1, 4, 4)))],
    "Unflatten": lambda: [(A(-1, (2, 2)), A(real(3, 4)))],
    "LazyLinear": lambda: [(A(2), A(real(3, 4)))],
    "Upsample": lambda: [
        (A(scale_factor=2, mode=mode), A(real(1, 2, 3, 3))) for mode in ("nearest", "bilinear", "bicubic")
    ],
    "UpsamplingBilinear2d UpsamplingNearest2d": lambda: [(A(scale_factor=2), A(real(1, 2, 3, 3)))],
    "EmbeddingBag": lambda: [(A(3, 4, mode=mode), A(index(2, 3))) for mode in ("mean", "sum", "max")],
    "MaxUnpool1d": lambda: _unpool(1),
    "MaxUnpool2d": lambda: _unpool(2),
    "MaxUnpool3d": lambda: _unpool(3),
    "AdaptiveAvgPool1d": lambda: _global_pool(1),
    "AdaptiveAvgPool2d": lambda: _global_pool(2),
    "AdaptiveAvgPool3d": lambda: _global_pool(3),
    "AdaptiveLogSoftmaxWithLoss": lambda: [(A(4, 3, [1], div_value=2.0), A(real(3, 4), index(3)))],
    "RNN GRU LSTM": _recurrent,
    "FractionalMaxPool2d": lambda: [(A(2, output_size=2), arguments) for arguments in pooled(2)],
    "FractionalMaxPool3d": lambda: [(A(2, output_size=2), arguments) for arguments in pooled(3)],
    "Embedding": lambda: [(A(3, 4, max_norm=1.0), A(index(*shape))) for shape in SHAPES],
    "MultiheadAttention": lambda: [
        (A(4, 2, dropout=p), A(real(*shape), real(*shape), real(*shape), need_weights=weights))
        for p, weights, shape in itertools.product((0.0, 0.1), (True, False), ((3, 4), (3, 2, 4)))
    ],
    "TransformerEncoderLayer": lambda: _transformer(1, lambda p: A(4, 2, 8, p)),
    "TransformerDecoderLayer": lambda: _transformer(2, lambda p: A(4, 2, 8, p)),
    "Transformer": lambda: _transformer(2, lambda p: A(4, 2, 1, 1, 8, p)),
    "TransformerEncoder": lambda: _transformer(1, lambda p: A(nn.TransformerEncoderLayer(4, 2, 8, p), 1)),
    "TransformerDecoder": lambda: _transformer(2, lambda p: A(nn.TransformerDecoderLayer(4, 2, 8, p), 1)),
}


def sources() -> Iterator[tuple[str, Source]]:
    for names, make in MODULES.items():
        for name in (f"torch.nn.{name}" for name in names.split()):
            yield name, functools.partial(_module_samples, name, make)


def _module_samples(name: str, make: Callable[[], list[tuple[A, A]]]) -> list[Sample]:
    return [module_sample(resolve(name), *pair, training) for pair in make() for training in (True, False)]
