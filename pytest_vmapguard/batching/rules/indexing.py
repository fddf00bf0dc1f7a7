"""Ops that read or write at indices or under a mask.

Indices go through `gather` and `scatter` along a sample's own dim, so one that is out of range raises
as it does in the loop, and cannot reach the next sample.
"""

from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.batching.call import Call, require
from pytest_vmapguard.batching.pointwise import pointwise
from pytest_vmapguard.batching.strategies import as_plain, checked, chunked, decomposed, leading
from pytest_vmapguard.dispatch.batch_rules import all_true

# Up to this many test elements, comparing with each is faster than a binary search.
_FEW_TEST_ELEMENTS = 8


def masked_fill(call: Call) -> Any:
    require(call.rank("value") == 0)
    if "value" not in call.batched:
        return pointwise(call, leave="value")
    return _fill_with_batched_value(call)


def _where(self: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    converted = value.to(self)
    if value.dtype != self.dtype and value.dtype != torch.bool:
        # The op refuses a value that overflows, which a conversion would hide.
        require(all_true(torch.isclose(converted.to(value.dtype), value, rtol=0.01, atol=1, equal_nan=True)))
    return torch.where(mask, converted, self)


_fill_with_batched_value = checked(decomposed(_where))


def masked_fill_(call: Call) -> Any:
    if "value" not in call.batched:
        return masked_fill(call)
    return as_plain(chunked(_fill_with_batched_value))(call)


def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    self, mask = torch.broadcast_tensors(self, mask)
    # Counting from 1 leaves place 0 for the elements that come before the mask's first.
    places = mask.flatten().cumsum(0)
    padded = torch.nn.functional.pad(source.flatten(), (1, 0))
    return torch.where(mask, padded.gather(0, places).view(mask.shape), self)


def masked_scatter_backward(grad_output: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    grad_output, mask = torch.broadcast_tensors(grad_output, mask)
    places = mask.flatten().cumsum(0) * mask.flatten()
    padded = grad_output.new_zeros(torch.Size(sizes).numel() + 1).scatter(0, places, grad_output.flatten())
    return padded[1:].view(sizes)


def _flat_index(call: Call) -> Tensor:
    index = call["index"]
    index = torch.where(index < 0, index + call.shape("self").numel(), index)
    return call.replaced(index=index).flat("index")


def take(call: Call) -> Tensor:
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
    if "test_elements" not in call.batched and call.shape("test_elements").numel() <= _FEW_TEST_ELEMENTS:
        # What is unique in a sample need not be in the batch.
        found: Tensor = call.run(assume_unique=False)
        return found
    dtype = torch.result_type(
        *(torch.empty(call.shape(name)[:1], dtype=call[name].dtype) for name in call.tensors())
    )
    require(dtype == torch.promote_types(call["elements"].dtype, call["test_elements"].dtype))
    elements = call.flat("elements").detach().to(dtype).contiguous()
    tests = (
        call.flat("test_elements")[: call.size if "test_elements" in call.batched else 1].detach().to(dtype)
    )
    if 0 < tests.shape[1] <= _FEW_TEST_ELEMENTS:
        found = elements == tests[:, :1]
        for column in tests.split(1, dim=1)[1:]:
            found = found | (elements == column)
    else:
        found = _found_by_search(elements, tests)
    return (~found if call["invert"] else found).view(call.size, *call.shape("elements"))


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
    require(call.rank("self") > 0)
    # The k-th element that is not zero is the first at which their running count reaches k.
    counts = call.flat("self").bool().cumsum(1)
    wanted = torch.arange(1, call["size"] + 1, device=counts.device).repeat(call.size, 1)
    places = torch.searchsorted(counts, wanted)
    missing = places == counts.shape[1]
    coordinates = []
    for length in reversed(call.shape("self")[1:]):
        coordinates.append(places % length)
        places = places // length
    return torch.stack([places, *reversed(coordinates)], 2).masked_fill(
        missing[..., None], call["fill_value"]
    )


def fill_diagonal_(call: Call) -> Any:
    require(call.rank("self") == 2 and not call["wrap"])
    return call["self"].diagonal(0, 1, 2).fill_(call["fill_value"])
