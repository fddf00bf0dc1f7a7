"""`linspace(0, rate, depth)` gives layers their rates of dropout, and with a rate of 0 none draws numbers."""

from dataclasses import dataclass

from vmapguard_lint.flow.core.copying import replace
from vmapguard_lint.flow.core.data import Tensor
from vmapguard_lint.flow.core.values import Const, Value


@dataclass(eq=False, kw_only=True)
class Uniform(Tensor):
    """Each element is `number`. Its rows are uniform too, and what is computed from it is not."""

    number: Const | None


def linspace(tensor: Tensor, start: Value, end: Value) -> Tensor:
    return Uniform(**vars(tensor), number=start) if isinstance(start, Const) and start == end else tensor


def after_write(tensor: Tensor) -> Tensor:
    return replace(tensor, number=None) if isinstance(tensor, Uniform) else tensor
