"""Ops that read or write at indices.

Indices go through `gather` and `scatter` along a sample's own dim, so one that is out of range raises
as it does in the loop, and cannot reach the next sample.
"""

from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.batching.call import Call, require
from pytest_vmapguard.batching.strategies import leading

# Up to this many test elements, comparing with each is faster than a binary search.
_FEW_TEST_ELEMENTS = 40


def _flat_index(call: Call) -> Tensor:
    index = call["index"]
    # The shift gives -1 for an index that counts from the end, and is faster than a comparison.
    index = index.sub(index >> 63, alpha=call.shape("self").numel())
    return call.replaced(index=index).flat("index")


def take(call: Call) -> Any:
    if "self" not in call.batched:
        return call.run()
    require(call["index"].dtype == torch.int64)
    return call.flat("self").gather(1, _flat_index(call)).view(call.size, *call.shape("index"))


def put(call: Call) -> Tensor:
    require(
        call["index"].dtype == torch.int64 and call.shape("index").numel() == call.shape("source").numel()
    )
    scatter = torch.scatter_add if call["accumulate"] else torch.scatter
    result = scatter(call.flat("self"), 1, _flat_index(call), call.flat("source"))
    return result.view(call.size, *call.shape("self"))


def along_index(call: Call) -> Any:
    """The rule for `index_copy_`, `index_reduce` and `index_reduce_`."""
    if call.rank("self") == call.rank("source") == 0:
        call_1d = call.with_batched(
            self=call.stacked("self")[:, None], source=call.stacked("source")[:, None]
        )
        return along_index(call_1d)[:, 0]
    require(call.rank("self") == call.rank("source"))
    if "index" not in call.batched:
        return leading("self", "source", dim="dim")(call)
    target, source, dim = call.stacked("self"), call.stacked("source"), call.dim("self", call["dim"])
    index = call.flat("index")
    expected = (*target.shape[:dim], index.shape[1], *target.shape[dim + 1 :])
    require(call.rank("index") <= 1 and index.dtype == torch.int64 and source.shape == expected)
    index = index.view([length if at in (0, dim) else 1 for at, length in enumerate(expected)]).expand(
        expected
    )
    if "reduce" not in call.arguments:
        return target.scatter_(dim, index, source)
    require(call["reduce"] != "sum")
    scatter = target.scatter_reduce_ if call.signature.in_place else target.scatter_reduce
    return scatter(dim, index, source, call["reduce"], include_self=call["include_self"])


def scatter_(call: Call) -> Any:
    # A 0-dim tensor counts as one of a single element.
    tensors = {name: call.stacked(name) for name in call.tensors()}
    call = call.with_batched(
        **{name: each if each.dim() > 1 else each[:, None] for name, each in tensors.items()}
    )
    return call.run(dim=call.dim("self", call["dim"]))


def isin(call: Call) -> Tensor:
    dtype = torch.result_type(
        *(torch.empty(call.shape(name)[:1], dtype=call[name].dtype) for name in call.tensors())
    )
    require(dtype == torch.promote_types(call["elements"].dtype, call["test_elements"].dtype))
    elements = call.flat("elements").detach().to(dtype).contiguous()
    tests = (
        call.flat("test_elements")[: call.size if "test_elements" in call.batched else 1].detach().to(dtype)
    )
    if 0 < tests.shape[1] <= _FEW_TEST_ELEMENTS:
        found = _found_by_comparison(elements, tests)
    else:
        found = _found_by_search(elements, tests)
    return (~found if call["invert"] else found).view(call.size, *call.shape("elements"))


def _found_by_comparison(elements: Tensor, tests: Tensor) -> Tensor:
    # On the CPU, a comparison is vectorized only if its result has the dtype of its operands.
    first, *others = tests.split(1, dim=1)
    matches = elements.clone().eq_(first)
    for column in others:
        matches += elements.clone().eq_(column)
    return matches.bool()


def _found_by_search(elements: Tensor, tests: Tensor) -> Tensor:
    tests = tests.sort().values
    # NaN sorts last, but would lead the search astray.
    keys = tests.nan_to_num(torch.inf, torch.inf, -torch.inf).contiguous()
    places = torch.searchsorted(keys.squeeze(0), elements).clamp_max(tests.shape[1] - 1)
    return tests.expand(elements.shape[0], -1).gather(1, places) == elements


def unfold_backward(call: Call) -> Any:
    sizes = call["input_sizes"]
    if not sizes:
        require(call.shape("grad_in") == (1,))
        return call["grad_in"][:, 0].clone()
    require(-len(sizes) <= call["dim"] < len(sizes))
    return call.run(input_sizes=[call.size, *sizes], dim=call["dim"] % len(sizes) + 1)


def nonzero_static(call: Call) -> Tensor:
    if call.rank("self") == 0:
        return torch.empty(call.size, call["size"], 0, dtype=torch.int64, device=call["self"].device)
    chosen, size = call.flat("self").bool().long(), call["size"]
    count = chosen.shape[1]
    # Slot 0 takes the zeros and the last slot what does not fit. An empty slot points past the elements.
    slots = chosen.cumsum(1).mul_(chosen).clamp_max_(size + 1)
    elements = torch.arange(count, device=call.device).expand_as(slots)
    places = slots.new_full((call.size, size + 2), count).scatter(1, slots, elements)[:, 1:-1]
    coordinates = torch.ones(call.shape("self"), dtype=torch.bool, device=call.device).nonzero_static(
        size=count
    )
    table = torch.nn.functional.pad(coordinates, (0, 0, 0, 1), value=call["fill_value"])
    return table.index_select(0, places.flatten()).view(call.size, size, call.rank("self"))


def fill_diagonal_(call: Call) -> Any:
    require(call.rank("self") == 2 and not call["wrap"])
    return call["self"].diagonal(0, 1, 2).fill_(call["fill_value"])
