"""Second opinions on the errors of `audit_survey.py`, from plain torch alone."""

import ast
import re

import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.gradcheck import GradcheckError
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten


class Case:
    """An op and its sample, as a function of the sample's tensors."""

    def __init__(self, op, args, kwargs):
        self.op, self.args = op, args
        self.leaves, self.spec = tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def outputs(self, *tensors):
        remaining = iter(tensors)
        filled = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(filled, self.spec)
        return tuple(leaf for leaf in tree_leaves(self.op(*args, **kwargs)) if torch.is_tensor(leaf))

    def outputs_and_inputs(self, *tensors):
        return (*self.outputs(*tensors), *tensors)

    def levels(self, message):
        """For each vmap that the message names, one dim for each tensor."""
        found = []
        for text in re.findall(r"in_dims=(\(.*?\))(?: o|, out)", message.splitlines()[0]):
            dims = []
            for arg, dim in zip(self.args, ast.literal_eval(text), strict=False):
                leaves = tree_leaves(arg)
                spread = [None] * len(leaves) if dim is None else tree_leaves(dim)
                dims += [each for each, leaf in zip(spread, leaves, strict=True) if torch.is_tensor(leaf)]
            found.append((*dims, *[None] * (len(self.tensors) - len(dims))))
        return found or [(0,) * len(self.tensors)]


def confirms(finding, op, args, kwargs):
    return CHECKS[finding.check](Case(op, args, kwargs), finding.message)


def copies(tensors):
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def fails(compute, expected=None):
    """Whether it raises, or differs from what is expected."""
    try:
        actual = compute()
        if expected is not None:
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except (AssertionError, RuntimeError, IndexError):
        return True
    return False


def batch_of(tensors, levels, size):
    for depth, dims in enumerate(reversed(levels)):
        scales = [1 - row / 10 for row in range(size + depth)]
        tensors = [
            t
            if dim is None
            else torch.stack([t * scale if t.is_floating_point() else t for scale in scales], dim)
            for t, dim in zip(tensors, dims, strict=True)
        ]
    return tensors


def vmapped(fn, levels):
    for dims in reversed(levels):
        fn = torch.vmap(fn, dims, randomness="different")
    return lambda *batch: fn(*copies(batch))


def looped(fn, levels):
    def loop(*batch):
        if not levels:
            return fn(*copies(batch))
        pairs = list(zip(batch, levels[0], strict=True))
        size = next(t.shape[dim] for t, dim in pairs if dim is not None)
        rows = [
            looped(fn, levels[1:])(*(t if d is None else t.select(d, i) for t, d in pairs))
            for i in range(size)
        ]
        return tuple(map(torch.stack, zip(*rows, strict=True)))

    return loop


def batching_rule(case, message):
    levels = case.levels(message)
    batch = batch_of([tensor.detach() for tensor in case.tensors], levels, 2)
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        return fails(lambda: vmapped(case.outputs, levels)(*batch))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


def vmap_values(case, message):
    levels = case.levels(message)
    backward = "backward()" in message

    def result(fn, batch):
        if not backward:
            return fn(*batch)
        total = sum(output.square().sum() for output in fn(*batch))
        return torch.autograd.grad(total, [tensor for tensor in batch if tensor.requires_grad])

    def differs(size):
        batch = batch_of([tensor if backward else tensor.detach() for tensor in case.tensors], levels, size)
        mapped = vmapped(case.outputs_and_inputs, levels)
        return fails(lambda: result(mapped, batch), result(looped(case.outputs_and_inputs, levels), batch))

    return differs(3) or differs(1)


def views_of(tensor, expanded):
    backwards = list(reversed(range(tensor.ndim)))
    yield tensor.permute(backwards).contiguous().permute(backwards)
    yield torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]
    if tensor.ndim and expanded:
        yield tensor.clone()[:1].expand(tensor.shape)


def on_views(case):
    """Each tensor in turn as a view, with the arguments that hold it."""
    tensors = [tensor.detach() for tensor in case.tensors]
    for index, tensor in enumerate(tensors):
        for view in views_of(tensor, expanded=not case.op._schema.is_mutable):
            yield view, [*copies(tensors[:index]), view, *copies(tensors[index + 1 :])]


def layout(case, message):
    return any(
        fails(lambda views=views: case.outputs(*views), case.outputs(*copies(views)))
        for _, views in on_views(case)
    )


def mutation(case, message):
    if "does not declare" in message:
        inputs = [tensor.detach() for tensor in copies(case.tensors)]
        case.outputs(*inputs)
        return not case.op._schema.is_mutable and not all(map(torch.equal, inputs, case.tensors))
    for view, views in on_views(case):
        if view.ndim and view.stride(-1) == 2:
            case.outputs(*views)
            if view.as_strided(view.shape, view.stride(), 1).any():
                return True
    return False


def gradient(case, message):
    """By gradcheck, at the sample and at its values reversed, as the audit also tries other values."""
    options = {"check_forward_ad": True} if "forward mode" in message else {}
    check = gradgradcheck if "second" in message else gradcheck
    for arrange in (torch.clone, lambda tensor: tensor.flatten().flip(0).view(tensor.shape)):
        inputs = [
            arrange(t.detach().double()).requires_grad_(t.requires_grad) if t.is_floating_point() else t
            for t in case.tensors
        ]
        try:
            check(
                lambda *tensors: case.outputs(*copies(tensors)), inputs, check_undefined_grad=False, **options
            )
        except GradcheckError:
            return True
    return False


def wrong_tag(case, message):
    inputs = copies(torch.broadcast_tensors(*(tensor.detach() for tensor in case.tensors)))
    outputs = case.outputs(*copies(inputs))
    if not outputs or any(output.shape != inputs[0].shape for output in outputs):
        return True
    reversed_outputs = tuple(output.flatten().flip(0) for output in outputs)
    return fails(lambda: case.outputs(*(tensor.flatten().flip(0) for tensor in inputs)), reversed_outputs)


CHECKS = {
    "batching-rule": batching_rule,
    "vmap-values": vmap_values,
    "wrong-tag": wrong_tag,
    "layout": layout,
    "gradient": gradient,
    "mutation": mutation,
}
