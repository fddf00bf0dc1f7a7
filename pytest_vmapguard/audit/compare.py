"""Tells a wrong result from one that differs only by rounding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.audit.call import Results, Run, Tensors, is_inexact, outline

_RTOL = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3}
_COARSEST_RTOL = 3e-2
_NUDGES = 4
_NOISE_MARGIN = 4


@dataclass(frozen=True)
class Comparison:
    rtol: float | None = None
    atol: float | None = None
    values: bool = True
    """Off for random functions, of which only shapes and dtypes can be compared."""

    def difference(self, actual: Results, expected: Results, reference: Run, inputs: Tensors) -> str | None:
        """Words for the first real difference. `expected` is `reference(inputs)`.

        A difference is put down to rounding where the reference moves as far when the last bits of its
        inputs change: at a cancellation, a tie, a jump or an ill-conditioned solve.
        """
        if actual.keys() != expected.keys():
            return f"the results are {', '.join(actual) or 'none'}, not {', '.join(expected) or 'none'}"
        nudged = None
        for label, want in expected.items():
            got = actual[label]
            if not isinstance(want, Tensor) and not self.values:
                continue
            if outline(got) != outline(want):
                return f"{label} is {outline(got)}, not {outline(want)}"
            if not isinstance(want, Tensor) or not self.values or identical(got, want):
                continue
            wrong = ~self._close(got, want, inputs)
            if wrong.any():
                if nudged is None:
                    # The drift of a function with state is not rounding.
                    is_steady = self._close(reference(inputs)[label], want, inputs).all()
                    nudged = _nudged_results(reference, inputs) if is_steady else []
                wrong &= ~_within_noise(got, want, [results.get(label) for results in nudged])
            if wrong.any():
                return _describe(label, got, want, wrong)
        return None

    def _close(self, got: Tensor, want: Tensor, inputs: Tensors) -> Tensor:
        if not is_inexact(want):
            return plain(got) == plain(want)
        coarsest = max(_RTOL.get(t.dtype.to_real(), _COARSEST_RTOL) for t in (want, *inputs) if is_inexact(t))
        rtol = coarsest if self.rtol is None else self.rtol
        got, want = widened(got), widened(want)
        sizes = want[want.isfinite()].abs()
        typical = sizes.median().item() if sizes.numel() else 0.0
        atol = rtol * typical if self.atol is None else self.atol
        return torch.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)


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
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def widened(tensor: Tensor) -> Tensor:
    return plain(tensor).to(torch.complex128 if tensor.is_complex() else torch.float64)


def _nudged_results(reference: Run, inputs: Tensors) -> list[Results]:
    generator = torch.Generator().manual_seed(0)

    def nudge(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return tensor
        ulps = torch.randint(-2, 3, tensor.shape, generator=generator, device="cpu")
        return (widened(tensor) * (1 + ulps.double() * torch.finfo(tensor.dtype).eps)).to(tensor)

    found = []
    for _ in range(_NUDGES):
        try:
            found.append(reference(tuple(map(nudge, inputs))))
        except Exception:
            continue  # The nudge left the function's domain.
    return found


def _within_noise(got: Tensor, want: Tensor, nudged: list[Any]) -> Tensor:
    noise = torch.zeros(want.shape, dtype=torch.float64, device="cpu")
    for other in nudged:
        if outline(other) == outline(want):
            noise = noise.maximum(_distance(other, want))
    if not is_inexact(want):
        return noise > 0
    # A few nudges leave some elements where they were by chance.
    return _distance(got, want) <= _NOISE_MARGIN * noise.maximum(noise.nan_to_num(posinf=0).median())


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
