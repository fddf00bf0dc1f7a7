"""Tries each spelling with dims out of range, too few dims, memory formats, sparse operands and no_grad."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from catalog_generator.listener import listening
from catalog_generator.samples import CALL, CONSTRUCTOR, Sample, Slot, resolve, tensors_in, unpack
from catalog_generator.signatures import signatures_of
from pytest_vmapguard.catalog.causes import BY_NAME
from pytest_vmapguard.catalog.operand_limits import RAISES, DimParameter, sparse_case

FIRST = Slot(CALL, 0)
_DIM = re.compile(r"dim|axis|source|destination")
_OUT_OF_RANGE = "Dimension out of range"
_FORMATS = {"channels_last": 4, "channels_last_3d": 5, "contiguous_format": 4, "preserve_format": 4}
_LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
_DENSE_SHAPES = ([(4, 4)], [(4, 4)] * 2, [(4, 4), (4,)], [(4, 4)] * 3)


def error_of(work: Callable[[], object]) -> str | None:
    try:
        if work() is NotImplemented:
            return "the operator does not take these operands"
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def run(sample: Sample) -> Any:
    operands = tree_map_only(torch.Tensor, torch.clone, list(sample.operands.values()))
    copied = dict(zip(sample.operands, operands, strict=True))
    args, kwargs = unpack(copied, CALL)
    return sample.prepare(copied)(*args, **kwargs)


def dim_candidates(name: str) -> list[DimParameter]:
    """The parameters whose names speak of a dim."""
    found = []
    for is_of_constructor, signature in zip((False, True), signatures_of(name), strict=True):
        for position, names in enumerate([*signature.positional, *signature.keywords]):
            keyword = next(filter(_DIM.search, names.split("|")), None)
            if keyword and "keep" not in names:
                at = position if position < len(signature.positional) else None
                found.append(DimParameter(keyword, at, signature.defaults.get(names), 0, is_of_constructor))
    return found


def dims(name: str, samples: Sequence[Sample]) -> list[DimParameter]:
    found, candidates = defaultdict(set), dim_candidates(name)
    for sample in samples:
        if rank := _rank(sample):
            for parameter in candidates:
                with_dim = partial(_with_dim, name, sample, parameter)
                errors = {dim: error_of(partial(with_dim, dim)) or "" for dim in range(-rank - 2, rank + 2)}
                refused = {dim for dim, error in errors.items() if _OUT_OF_RANGE in error}
                if not all(errors.values()):
                    beyond = ({dim for dim in errors if not -rank - n <= dim < rank + n} for n in (0, 1))
                    found[parameter].add(
                        next((n for n, wanted in enumerate(beyond) if refused == wanted), -1)
                    )
    return [each._replace(added=min(added)) for each, added in found.items() if added in ({0}, {1})]


def ranks(samples: Sequence[Sample]) -> list[int]:
    """Below the least rank that ran, those at which the error always speaks of dims."""
    errors = defaultdict(list)
    for sample in samples:
        if isinstance(sample.operands[FIRST], torch.Tensor):
            rank = _rank(sample)
            errors[rank].append(None)
            for lost in range(1, rank + 1):
                errors[rank - lost].append(error_of(partial(run, _without_dims(sample, lost, [FIRST]))))
                slots = [slot for slot in sample.operands if slot.part == CALL]
                if error_of(partial(run, _without_dims(sample, lost, slots))) is None:
                    errors[rank - lost].append(None)
    least = min((rank for rank, texts in errors.items() if None in texts), default=0)
    return [rank for rank in range(least) if errors[rank] and all(map(_blames_the_rank, errors[rank]))]


def memory_formats(samples: Sequence[Sample]) -> list[str]:
    refused = []
    for sample, (name, rank) in itertools.product(samples[:1], _FORMATS.items()):
        call = partial(_with_first, sample.with_operand(Slot(CALL, "memory_format"), getattr(torch, name)))
        batch = torch.ones([2] * (rank + 1))
        if error_of(partial(call, batch[0])) is None:
            error = error_of(partial(torch.vmap(partial(_for_effect, call), randomness="different"), batch))
            refused += [name] * _has_cause("memory-format", error)
    return refused


def needs_grad_mode(samples: Sequence[Sample]) -> bool:
    verdicts = set()
    for sample in samples:
        first = sample.operands[FIRST]
        if isinstance(first, torch.Tensor) and first.is_floating_point():
            work = partial(torch.func.jvp, partial(_gradient, sample), (first,), (torch.ones_like(first),))
            error = error_of(torch.no_grad()(work))
            verdicts.add(_has_cause("forward-mode", error) and error_of(work) is None)
            if False in verdicts:
                break
    return verdicts == {True}


def sparse(name: str) -> dict[str, str]:
    """Of calls with up to three matrices or vectors, of which one is sparse."""
    function, found = resolve(name), defaultdict[str, dict[str, str | None]](dict)
    for shapes, layout in itertools.product(_DENSE_SHAPES, _LAYOUTS):
        for at in range(len(shapes)):
            layouts = [layout if index == at else "dense" for index in range(len(shapes))]
            if error_of(partial(function, *map(_operand, shapes, layouts))) is not None:
                continue
            for batched in filter(any, itertools.product((False, True), repeat=len(shapes))):
                exact = sparse_case(layouts, batched, [len(shape) for shape in shapes])
                found[sparse_case(layouts, batched)][exact] = _outcome(function, shapes, layouts, batched)
    merged: dict[str, str | None] = {}
    for case, by_ranks in found.items():
        outcomes = set(by_ranks.values())
        merged |= {case: outcomes.pop()} if len(outcomes) == 1 else by_ranks
    return {case: outcome for case, outcome in merged.items() if outcome}


def _outcome(
    function: Callable[..., Any],
    shapes: Sequence[tuple[int, ...]],
    layouts: Sequence[str],
    batched: Sequence[bool],
) -> str | None:
    sizes = [(3, *shape) if is_batched else shape for shape, is_batched in zip(shapes, batched, strict=True)]
    mapped = torch.vmap(partial(_for_effect, function), tuple(0 if each else None for each in batched))
    with listening() as listener:
        error = error_of(partial(mapped, *map(_operand, sizes, layouts)))
        loops = listener.take()
    if error is None:
        return loops[0] if loops else None
    is_to_blame = _has_cause("sparse", error) or error_of(partial(mapped, *map(torch.ones, sizes))) is None
    return RAISES if is_to_blame else None


def _operand(shape: tuple[int, ...], layout: str) -> torch.Tensor:
    dense = torch.ones(shape)
    return dense if layout == "dense" else dense.to_sparse(layout=_LAYOUTS[layout if shape[1:] else "coo"])


def _for_effect(function: Callable[..., Any], *args: Any) -> torch.Tensor:
    function(*args)
    return torch.zeros(())


def _with_first(sample: Sample, first: torch.Tensor) -> Any:
    return run(sample.with_operand(FIRST, first))


def _gradient(sample: Sample, first: torch.Tensor) -> Any:
    output, pull_back, *_ = torch.func.vjp(lambda x: tensors_in(_with_first(sample, x))[0], first)
    return pull_back(output)


def _rank(sample: Sample) -> int:
    return tensors_in(sample.operands[FIRST])[0].dim()


def _has_cause(name: str, error: str | None) -> bool:
    return any(re.search(wording, error or "") for wording in BY_NAME[name].wordings)


def _blames_the_rank(error: str | None) -> bool:
    # Which dim is out of range depends on the other arguments.
    says_so = _has_cause("batch-dim", error) or "must have at least" in (error or "")
    return says_so and _OUT_OF_RANGE not in (error or "")


def _without_dims(sample: Sample, lost: int, slots: Sequence[Slot]) -> Sample:
    for slot in slots:
        operand = sample.operands[slot]
        if isinstance(operand, torch.Tensor) and operand.numel():
            sample = sample.with_operand(slot, operand[(0,) * min(lost, operand.dim())])
    return sample


def _with_dim(name: str, sample: Sample, parameter: DimParameter, dim: int) -> Any:
    part = CONSTRUCTOR if parameter.is_of_constructor else CALL
    slot = Slot(part, parameter.keyword if parameter.position is None else parameter.position)
    sample = sample.with_operand(slot if slot in sample.operands else Slot(part, parameter.keyword), dim)
    if parameter.is_of_constructor:
        args, kwargs = unpack(sample.operands, CONSTRUCTOR)
        sample = replace(sample, prepare=lambda _: resolve(name)(*args, **kwargs))
    return run(sample)
