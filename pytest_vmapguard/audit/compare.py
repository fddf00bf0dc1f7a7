"""Tells a wrong result from one that differs only by rounding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.audit.sample_call import Results, Run, Tensors, is_inexact, outline
from pytest_vmapguard.errors import InputError

_RTOL = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3}
_COARSEST_RTOL = 3e-2
_ROUNDS = 8
_NEAR_MISS = 100
_NOISE_MARGIN = 4


@dataclass(frozen=True)
class Comparison:
    rtol: float | None = None
    atol: float | None = None
    values: bool = True
    """Off for random functions, of which only shapes and dtypes can be compared."""
    tf32: bool = False
    """Whether float32 counts for no more digits than TF32 has, which are float16's."""

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise InputError(f"{name} must be a number of 0 or more, not {value!r}")

    def difference(self, actual: Results, expected: Results, reference: Run, inputs: Tensors) -> str | None:
        """Words for the first real difference. `expected` is `reference(inputs)`.

        A difference is put down to rounding where the reference moves as far when the last bits of its
        inputs change: at a cancellation, a tie, a jump or an ill-conditioned solve.
        """
        if actual.keys() != expected.keys():
            return f"the results are {', '.join(actual) or 'none'}, not {', '.join(expected) or 'none'}"
        for label, want in expected.items():
            got = actual[label]
            if not isinstance(want, Tensor) and not self.values:
                continue
            if outline(got) != outline(want):
                return f"{label} is {outline(got)}, not {outline(want)}"
            if not isinstance(want, Tensor) or not self.values or identical(got, want):
                continue
            wrong = ~self._close(got, want, inputs)
            # The drift of a function with state is not rounding.
            if wrong.any() and self._close(reference(inputs)[label], want, inputs).all():
                wrong = _beyond_noise(got, want, wrong, self._noise(label, want, reference, inputs))
            if wrong.any():
                return _describe(label, got, want, wrong)
        return None

    def _close(self, got: Tensor, want: Tensor, inputs: Tensors) -> Tensor:
        if not is_inexact(want):
            return plain(got) == plain(want)
        dtypes = [self._rounds_like(tensor) for tensor in (want, *inputs) if is_inexact(tensor)]
        coarsest = max(_RTOL.get(dtype, _COARSEST_RTOL) for dtype in dtypes)
        rtol = coarsest if self.rtol is None else self.rtol
        got, want = widened(got), widened(want)
        sizes = want[want.isfinite()].abs()
        typical = sizes.median().item() if sizes.numel() else 0.0
        atol = rtol * typical if self.atol is None else self.atol
        return torch.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)

    def _rounds_like(self, tensor: Tensor) -> torch.dtype:
        dtype = tensor.dtype.to_real()
        return torch.float16 if self.tf32 and dtype == torch.float32 else dtype

    def _nudged(self, inputs: Tensors, generator: torch.Generator, in_step: bool) -> Tensors:
        """The inputs with other last bits. In a long sum these cancel, unless they move `in_step`."""

        def nudge(tensor: Tensor) -> Tensor:
            ulps = torch.randint(-2, 3, () if in_step else tensor.shape, generator=generator, device="cpu")
            return (widened(tensor) * (1 + ulps.double() * torch.finfo(self._rounds_like(tensor)).eps)).to(
                tensor
            )

        return tuple(nudge(tensor) if is_inexact(tensor) else tensor for tensor in inputs)

    def _noise(self, label: str, want: Tensor, reference: Run, inputs: Tensors) -> Iterator[Tensor]:
        """How far each element of a result has moved, after each round of nudges."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.zeros(want.shape, dtype=torch.float64, device="cpu")
        for _ in range(_ROUNDS):
            for in_step in (False, False, False, True):
                try:
                    other = reference(self._nudged(inputs, generator, in_step)).get(label)
                except Exception:
                    continue  # The nudge left the function's domain.
                if isinstance(other, Tensor) and outline(other) == outline(want):
                    noise = noise.maximum(_distance(other, want))
            yield noise


def identical(a: Any, b: Any) -> bool:
    """Exact equality, with NaN equal to NaN."""
    if outline(a) != outline(b):
        return False
    if not isinstance(a, Tensor):
        return True
    a, b = plain(a), plain(b)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def plain(tensor: Tensor) -> Tensor:
    """The values as a dense CPU tensor."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)  # It has no kernels for comparing.
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def widened(tensor: Tensor) -> Tensor:
    return plain(tensor).to(torch.complex128 if tensor.is_complex() else torch.float64)


def _beyond_noise(got: Tensor, want: Tensor, wrong: Tensor, rounds: Iterator[Tensor]) -> Tensor:
    """The elements of `wrong` that rounding does not explain. Only a near miss gets further rounds."""
    distance = _distance(got, want)
    for noise in rounds:
        if is_inexact(want):
            # A few nudges leave some elements where they were by chance.
            wrong = wrong & (distance > _NOISE_MARGIN * noise.maximum(noise.nan_to_num(posinf=0).median()))
        else:
            wrong = wrong & (noise == 0)
        if not wrong.any() or distance[wrong].max() > _NEAR_MISS * noise.max():
            break
    return wrong


def _distance(a: Tensor, b: Tensor) -> Tensor:
    a, b = widened(a), widened(b)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(same, 0)


def _describe(label: str, got: Tensor, want: Tensor, wrong: Tensor) -> str:
    index = tuple(wrong.nonzero()[0].tolist())
    got_text, want_text = (number(plain(tensor)[index].item()) for tensor in (got, want))
    if not index:
        return f"{label} is {got_text}, not {want_text}"
    share = f"{int(wrong.sum())} of {wrong.numel()} elements differ"
    return f"{label} has {got_text} at {list(index)}, not {want_text} ({share})"


def number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"
