"""Samples for the functions and methods, and the arguments of them, that `op_db` lacks."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from catalog_generator.operands import SHAPES, each_shape, index, mask, pooled, real
from catalog_generator.samples import Arguments as A
from catalog_generator.samples import Sample, Source, function_sample, is_public


def _indices() -> list[object]:
    plain = [0, slice(1, None), None, ..., (slice(None), 0)]
    tensors = [
        index(),
        index(2),
        index(2, 2),
        mask(3),
        mask(3, 4),
        (slice(None), index(2)),
        (slice(None), mask(4)),
    ]
    return plain + tensors


def _attention() -> list[A]:
    options = [
        {},
        {"is_causal": True},
        {"scale": 0.5},
        {"dropout_p": 0.5},
        {"dropout_p": 0.1, "is_causal": True},
    ]
    options += [{"attn_mask": mask(3, 3)}, {"attn_mask": real(3, 3)}]
    shapes = [(3, 4), (2, 3, 4), (1, 2, 3, 4), (2, 2, 3, 8), (2, 1, 2, 3, 4)]
    return [A(real(*shape), real(*shape), real(*shape), **extra) for shape in shapes for extra in options]


def _dropout(*shapes: tuple[int, ...]) -> list[A]:
    options = itertools.product(shapes, (0.0, 0.2), (True, False), (True, False))
    return [
        A(real(*shape), p=p, training=training, inplace=inplace) for shape, p, training, inplace in options
    ]


def _cell(gates: int, hidden: object) -> list[A]:
    return [A(real(2, 3), hidden, real(4 * gates, 3), real(4 * gates, 4), real(4 * gates), real(4 * gates))]


def _unary() -> list[A]:
    return each_shape(lambda *s: A(real(*s)))


def _binary() -> list[A]:
    return each_shape(lambda *s: A(real(*s), real(*s)))


# Spellings that share their samples are named together, without the leading `torch.`.
FUNCTIONS: dict[str, Callable[[], list[A]]] = {
    "where": lambda: each_shape(lambda *s: A(mask(*s)), lambda *s: A(mask(*s), real(*s), real(*s))),
    "Tensor.where": lambda: each_shape(lambda *s: A(real(*s), mask(*s), real(*s))),
    "einsum": lambda: [A("ij,jk", real(2, 3), real(3, 2)), A("ii", real(3, 3)), A("i,i", real(3), real(3))],
    "polygamma special.polygamma": lambda: each_shape(lambda *s: A(1, real(*s))),
    "Tensor.polygamma Tensor.polygamma_": lambda: each_shape(lambda *s: A(real(*s), 1)),
    "Tensor.__getitem__": lambda: [A(real(3, 4, *s), key) for key in _indices() for s in ((), (2,))],
    "Tensor.__setitem__": lambda: [
        A(real(3, 4), key, value) for key in _indices() for value in (1.0, real())
    ],
    "Tensor.__bool__ Tensor.is_nonzero is_nonzero": lambda: [A(real()), A(real(1))],
    "Tensor.__float__ Tensor.__complex__ Tensor.__int__": lambda: [A(real()), A(real(1))],
    "Tensor.__index__": lambda: [A(index())],
    "Tensor.__contains__": lambda: [A(real(4), real()), A(real(4), 0.5)],
    "Tensor.__len__ Tensor.__iter__ Tensor.__reversed__ Tensor.__array__": _unary,
    "detach numel is_complex is_floating_point is_tensor is_conj poisson bernoulli": _unary,
    "as_tensor asarray tensor": lambda: [*_unary(), A([real(), real()]), A((real(), 1.0)), A([1.0, 2.0])],
    "Tensor.new_tensor": lambda: [*_binary(), A(real(3), [real(), real()]), A(real(3), [1.0, 2.0])],
    "special.gammainc special.gammaincc is_same_size result_type": _binary,
    "Tensor.copy_ Tensor.type_as Tensor.to": lambda: [*_binary(), A(real(3), real(3).double())],
    "Tensor.type Tensor.to": lambda: [A(real(3), torch.float64), A(real(3))],
    "Tensor.size Tensor.stride": lambda: [A(real(3), 0), A(real(3))],
    "Tensor.resize_": lambda: [A(real(4), (2, 2))],
    "Tensor.fill_diagonal_": lambda: [A(real(3, 3), 0.0), A(real(3, 4), 1.5)],
    "Tensor.random_": lambda: each_shape(lambda *s: A(real(*s)), lambda *s: A(real(*s), 0, 5)),
    "Tensor.normal_ Tensor.uniform_": lambda: [*_unary(), A(real(3), 0.0, 2.0)],
    "Tensor.bernoulli_": lambda: [*_unary(), *_binary(), A(real(3), 0.3)],
    "Tensor.masked_fill Tensor.masked_fill_ masked_fill": lambda: each_shape(
        lambda *s: A(real(*s), mask(*s), 0.0), lambda *s: A(real(*s), mask(*s), real())
    ),
    "repeat_interleave Tensor.repeat_interleave": lambda: [
        *each_shape(lambda *s: A(real(*s), 2), lambda *s: A(real(*s), index(4), dim=-1)),
        *each_shape(
            lambda *s: A(real(*s), 2, dim=0), lambda *s: A(real(*s), index(4), dim=-1, output_size=3)
        ),
        A(real(4), index(4)),
        A(index(4)),
    ],
    "clamp clip clamp_ clip_ Tensor.clamp Tensor.clip Tensor.clamp_ Tensor.clip_": lambda: [
        A(real(3, 4), low, high) for low in (None, 0.2, real(4)) for high in (None, 0.8, real(4))
    ],
    "nn.functional.leaky_relu nn.functional.elu nn.functional.celu celu": lambda: [A(real(3, 4), 0.5)],
    "nan_to_num Tensor.nan_to_num": lambda: [A(real(3, 4), nan=0.5, posinf=2.0, neginf=-2.0)],
    "nn.utils.rnn.pad_sequence": lambda: [A([real(3, *s), real(2, *s)]) for s in ((), (4,))],
    "nn.utils.get_total_norm nn.utils.parameters_to_vector": lambda: [A([real(3), real(3, 4)])],
    "rand randn": lambda: [A(3), A(2, 3), A((2, 3)), A(())],
    "randint": lambda: [A(5, (3,)), A(1, 5, (2, 3))],
    "randperm hann_window hamming_window blackman_window bartlett_window kaiser_window": lambda: [A(4)],
    "fft.fftfreq fft.rfftfreq": lambda: [A(4)],
    "normal": lambda: [*_binary(), A(0.0, 1.0, (3,)), A(0.0, 1.0, size=(2, 3))],
    "binomial": lambda: each_shape(lambda *s: A(real(*s).mul(9).round(), real(*s))),
    "pca_lowrank svd_lowrank": lambda: [A(real(4, 3), q=2)],
    "nn.functional.embedding": lambda: [
        A(index(*shape), real(3, 4), **extra)
        for shape in SHAPES
        for extra in ({}, {"padding_idx": 0}, {"max_norm": 1.0})
    ],
    "vander": lambda: [A(real(4)), A(real(4), N=3)],
    "slogdet Tensor.slogdet": lambda: [A(real(3, 3)), A(real(2, 3, 3))],
    "dropout alpha_dropout feature_dropout dropout_": lambda: [
        A(real(2, 3, *s), p, train) for p in (0.0, 0.2) for train in (True, False) for s in ((), (4,))
    ],
    "fake_quantize_per_tensor_affine": lambda: each_shape(lambda *s: A(real(*s), 0.1, 0, 0, 255)),
    "gru_cell": lambda: _cell(3, real(2, 4)),
    "lstm_cell": lambda: _cell(4, (real(2, 4), real(2, 4))),
    "rnn_tanh_cell rnn_relu_cell": lambda: _cell(1, real(2, 4)),
    "nn.functional.one_hot": lambda: each_shape(lambda *s: A(index(*s)), lambda *s: A(index(*s), 3)),
    "nn.functional.scaled_dot_product_attention": _attention,
    "nn.functional.dropout nn.functional.alpha_dropout": lambda: _dropout((4,), (3, 4)),
    "nn.functional.dropout1d": lambda: _dropout((3, 4), (2, 3, 4)),
    "nn.functional.dropout2d nn.functional.feature_alpha_dropout": lambda: _dropout(
        (2, 2, 3, 4), (1, 2, 3, 4)
    ),
    "nn.functional.dropout3d": lambda: _dropout((2, 2, 3, 4), (1, 2, 2, 3, 4)),
    "nn.functional.gumbel_softmax": lambda: [*_unary(), A(real(3, 4), hard=True)],
    "nn.functional.affine_grid": lambda: [A(real(1, 2, 3), [1, 1, 3, 3], align_corners=False)],
    "nn.functional.fold": lambda: [A(real(1, 4, 4), 3, 2), A(real(4, 4), 3, 2)],
    # To one element, these compute a mean instead.
    "nn.functional.adaptive_avg_pool1d": lambda: pooled(1, 1),
    "nn.functional.adaptive_avg_pool2d": lambda: [*pooled(2, 1), *pooled(2, (1, 1))],
    "nn.functional.adaptive_avg_pool3d": lambda: [*pooled(3, 1), *pooled(3, (1, 1, 1))],
    "nn.functional.lp_pool1d": lambda: pooled(1, 2.0, 2),
    "nn.functional.lp_pool2d": lambda: pooled(2, 2.0, 2),
    "nn.functional.lp_pool3d": lambda: pooled(3, 2.0, 2),
    "nn.functional.upsample": lambda: [A(real(1, 2, 3, 3), scale_factor=2)],
    "nn.init.constant_": lambda: [A(real(3, 4), 0.5)],
    "nn.init.dirac_": lambda: [A(real(2, 2, 3))],
    "nn.init.sparse_": lambda: [A(real(3, 4), 0.5)],
}


def sources(covered: set[str]) -> Iterator[tuple[str, Source]]:
    """`covered` names the spellings that have samples from torch."""
    functions = {f"torch.{name}" for names in FUNCTIONS for name in names.split()}
    for names, make in FUNCTIONS.items():
        for name in filter(is_public, (f"torch.{name}" for name in names.split())):
            yield name, functools.partial(_function_samples, name, make)
    for name in _untried_members(covered | functions):
        yield name, functools.partial(_function_samples, name, lambda: [A(real(3, 4)), A(real(2, 3, 4))])


def _untried_members(covered: set[str]) -> Iterator[str]:
    """Tensor's other attributes and the initialisers, which are tried with a tensor and nothing else."""
    names = [f"torch.Tensor.{name}" for name in dir(torch.Tensor) if not name.startswith("_")]
    names += [f"torch.nn.init.{name}" for name in dir(torch.nn.init) if name.endswith("_") and name[0] != "_"]
    on_other_devices = {"cuda", "xpu", "mtia", "ipu", "pin_memory", "share_memory_", "to_mkldnn"}
    for name in names:
        if name not in covered and name.rpartition(".")[2] not in on_other_devices and is_public(name):
            yield name


def _function_samples(name: str, make: Callable[[], list[A]]) -> list[Sample]:
    return [function_sample(name, arguments) for arguments in make()]
