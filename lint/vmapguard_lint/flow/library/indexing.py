"""Indexing tensors, where each part of the key decides which ops run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pytest_vmapguard.catalog import Outcome
from vmapguard_lint.flow.context import DIFFERENTIATING
from vmapguard_lint.flow.events import DynamicShape, HostRead, OpProblem, Spot
from vmapguard_lint.flow.lattice import tensors, vague
from vmapguard_lint.flow.library import effects, results
from vmapguard_lint.flow.library.effects import TorchCall
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Invocation
from vmapguard_lint.flow.values import NONE, NUMBER, TEXT, Backward, Const, Seq, Shape, Slice, Tensor, Value

_ELLIPSIS = Const(...)


def read(m: Machine, owner: Tensor, key: Value, spot: Spot) -> Value:
    m.use(owner, key)
    if owner.opaque and vague(key) == TEXT:
        return owner
    if _is_refused(m, owner, key, spot):
        return m.unknown()
    parts = _parts(key)
    replay = _replay_read(m, Invocation(spot, (owner, next(iter(tensors(key)), key))))
    item = results.derive(m, [owner, key], _shape(owner.shape, parts), boolean=owner.boolean, replay=replay)
    is_view = not tensors(key)
    return replace(
        item,
        opaque=owner.opaque and len(parts) == 1 and is_view and not isinstance(key, Slice),
        factory=owner.factory if is_view else None,
    )


def write(m: Machine, owner: Tensor, key: Value, value: Value, spot: Spot) -> None:
    m.use(owner, key, value)
    if owner.opaque and not isinstance(key, (Seq, Slice, Tensor)):
        return
    if results.check_write(m, owner, [key, value], spot, "item assignment") or _is_refused(
        m, owner, key, spot
    ):
        return
    computed = results.derive(m, [owner, value], replay=partial(_replay_write, m, spot))
    if computed.sources:
        results.rebind(m, owner, replace(owner, sources=computed.sources, tape=computed.tape))


def _parts(key: Value) -> list[Value]:
    return key.items if isinstance(key, Seq) and key.kind == "tuple" and key.rest is None else [key]


def _is_refused(m: Machine, owner: Tensor, key: Value, spot: Spot) -> bool:
    for part in _parts(key):
        if not isinstance(part, Tensor) or not part.levels:
            continue
        if part.boolean:
            m.emit(DynamicShape(spot=spot, operation="indexing with a boolean mask"), part)
            return True
        if part.rank == 0 and part.wrapped:  # Seeing no batch, torch takes it for a Python integer.
            m.emit(HostRead(spot=spot, reader="a scalar index under `grad`"), part)
            return True
        spelling = None if m.context.has(DIFFERENTIATING) else m.catalog.spelling("torch.Tensor.__getitem__")
        if spelling and effects.report_forward(m, TorchCall(spelling, Invocation(spot, (owner, part)))):
            return True
    return False


def _replay_write(m: Machine, spot: Spot, backward: Backward) -> None:
    """The backward pass of a write copies a part of the gradient."""
    copy = m.catalog.op("aten::copy_")
    if backward.legacy_at and backward.is_plain and copy and copy.legacy.outcome is Outcome.FALLS_BACK:
        event = OpProblem(
            spot=spot, spelling="torch.Tensor.__setitem__", problem="backward fallback", op=copy.name
        )
        m.emit(effects.at_legacy_call(event, backward.legacy_at))


def _replay_read(m: Machine, call: Invocation) -> Callable[[Backward], None]:
    spelling = m.catalog.spelling("torch.Tensor.__getitem__")
    if spelling is None:
        return lambda _: None
    return partial(effects.report_backward, m, TorchCall(spelling, call), m.context)


def _shape(shape: Shape | None, parts: list[Value]) -> Shape | None:
    if shape is None or parts.count(_ELLIPSIS) > 1:
        return None
    spare = len(shape) - sum(part not in (NONE, _ELLIPSIS) for part in parts)
    indices = [part for part in parts if isinstance(part, Tensor) and part.rank != 0]
    if spare < 0 or len(indices) > 1 or (indices and len(parts) > 1 and indices[0].rank != 1):
        return None
    sizes, result = iter(shape), list[int | None]()
    for part in parts:
        if part == NONE:
            result.append(1)
        elif part == _ELLIPSIS:
            result += [next(sizes) for _ in range(spare)]
        elif isinstance(part, Slice):
            size = next(sizes)
            result.append(None if size is None or part.span is None else len(range(size)[part.span]))
        elif (
            isinstance(part, Tensor) and part.shape is not None and (part.boolean is False or part.rank == 0)
        ):
            next(sizes)
            result += part.shape
        elif vague(part) == NUMBER:
            next(sizes)
        else:
            return None
    return (*result, *sizes)
