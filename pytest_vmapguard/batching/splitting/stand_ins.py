"""Functions of torch's that vmap refuses or loops over, in forms that it can batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_vmapguard.batching.rules import recurrent, sequences
from pytest_vmapguard.batching.splitting import hooks
from pytest_vmapguard.batching.splitting.callers import caller
from pytest_vmapguard.dispatch import batch_rules, levels
from pytest_vmapguard.dispatch.arguments import tensors_in
from pytest_vmapguard.dispatch.pytree import tree_leaves

_TORCH: Any = torch
_FLATTEN = torch.nn.RNNBase.flatten_parameters.__code__


def write(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call that may write, in a form that vmap takes if it refuses the given one."""
    if func is Tensor.__setitem__ and _is_fill_by_mask(*args):
        target, mask, value = args
        target.masked_fill_(mask[(..., *[None] * (target.dim() - mask.dim()))], value)
        return None
    out = kwargs.get("out")
    if isinstance(out, Tensor) and any(map(levels.levels_of, tensors_in(args, kwargs))):
        result = func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
        # Otherwise torch would resize `out`, or might compute in its dtype.
        if (result.shape, result.dtype) == (out.shape, out.dtype):
            return out.copy_(result)
    return func(*args, **kwargs)


def _is_fill_by_mask(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and bool(levels.levels_of(index))
    is_number = value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | complex)
    return (
        is_mask and is_number and index.shape == target.shape[: index.dim()] and index.device == target.device
    )


def _tolist(tensor: Tensor) -> Any:
    value = hooks.value_of(tensor)
    if value is None and levels.levels_of(tensor):
        return tensor.tolist()
    with levels.on_plain_tensors():
        return (batch_rules.innermost(tensor) if value is None else value).tolist()


def _int(tensor: Tensor) -> int:
    """Samples may agree on the whole part alone. The sum turns -0.0 into 0.0."""
    return int(tensor.detach().trunc() + 0.0 if tensor.is_floating_point() else tensor)


def _tensor(original: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([[a, -b], [b, a]])` reads each number, which stacking need not do."""
    leaves = tree_leaves(data) if isinstance(data, list | tuple) else ()
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not any(map(levels.levels_of, tensors)) or any(each.numel() != 1 for each in tensors):
        return original(data, *args, **kwargs)
    with levels.on_plain_tensors():
        blank = [torch.zeros((), dtype=each.dtype) if isinstance(each, Tensor) else each for each in leaves]
        like = original(blank, *args, **kwargs)

    def stacked(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([stacked(each) for each in item])
        return torch.as_tensor(item, dtype=like.dtype, device=like.device).detach().reshape(())

    return stacked(data).requires_grad_() if like.requires_grad else stacked(data)


def _recurrent(kind: str, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    step = sequences.STEPS[kind]
    if isinstance(args[2], bool):
        return sequences.padded(step, input, *args)
    return sequences.packed(step, input, _tolist(args[0]), *args[1:])


def _cell(name: str, plain: Callable[..., Any], input: Tensor, hx: Any, *weights: Tensor | None) -> Any:
    """The repairs of the cells come too late under `grad`, which has taken them apart by then."""
    if any(len(state) != len(input) for state in tree_leaves(hx)):
        return getattr(torch, name)(input, hx, *weights)  # For its error, where the sums would broadcast.
    return plain(input, hx, *(*weights, None, None)[:4])


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if tensor.dtype == torch.int64 and tensor.numel() and levels.levels_of(tensor):
        count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
        if ((tensor >= 0) & (tensor < count)).all():
            return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()
    return torch.nn.functional.one_hot(tensor, num_classes)


def _pack(input: Tensor, lengths: Tensor, batch_first: bool = False) -> tuple[Tensor, Tensor]:
    by_time = input.transpose(0, 1) if batch_first else input
    listed = _tolist(lengths)
    with levels.on_plain_tensors():
        # torch checks the lengths, and says which step of which sequence goes where.
        places = torch.arange(by_time.shape[:2].numel()).view(by_time.shape[:2])
        order, batch_sizes = _TORCH._pack_padded_sequence(places, torch.tensor(listed), False)
    return by_time.flatten(0, 1).index_select(0, order.to(input.device)), batch_sizes


def _unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: int) -> Any:
    listed = _tolist(batch_sizes)
    with levels.on_plain_tensors():
        rows, sizes = torch.arange(len(data)), torch.tensor(listed)
        places, lengths = _TORCH._pad_packed_sequence(rows, sizes, batch_first, len(data), length)
    padded = torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])
    return padded.index_select(0, places.flatten().to(data.device)).unflatten(0, places.shape), lengths


def _data_ptr(tensor: Tensor) -> int:
    """On a GPU, an RNN would copy its weights into one buffer. It does not if they seem to be aliases."""
    # Before Python 3.12, the comprehension that asks has a frame of its own.
    frames = caller(), caller().f_back
    is_flattening = any(frame and frame.f_code is _FLATTEN for frame in frames)
    return 0 if is_flattening else tensor.data_ptr()


STAND_INS: dict[Any, Callable[..., Any]] = {
    Tensor.tolist: _tolist,
    Tensor.__int__: _int,
    Tensor.data_ptr: _data_ptr,
    torch.tensor: partial(_tensor, torch.tensor),
    torch.as_tensor: partial(_tensor, torch.as_tensor),
    torch.nn.functional.one_hot: _one_hot,
    torch.gru_cell: partial(_cell, "gru_cell", recurrent.gru_cell),
    torch.lstm_cell: partial(_cell, "lstm_cell", recurrent.lstm_cell),
    torch.rnn_relu_cell: partial(_cell, "rnn_relu_cell", recurrent.relu_cell),
    torch.rnn_tanh_cell: partial(_cell, "rnn_tanh_cell", recurrent.tanh_cell),
    _TORCH._pack_padded_sequence: _pack,
    _TORCH._pad_packed_sequence: _unpack,
    # Only TransformerEncoder asks, and padding.py checks this for each sample.
    _TORCH._nested_tensor_from_mask_left_aligned: lambda *_: True,
    **{getattr(torch, kind): partial(_recurrent, kind) for kind in sequences.STEPS},
}
