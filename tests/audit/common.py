"""Samples and batching rules that the audit's tests share."""

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from pytest_vmapguard import check_op

MATRIX = torch.tensor([[0.7, -1.3, 2.1, 0.2], [-0.4, 1.6, -2.2, 0.9], [1.1, 0.3, -0.8, 2.7]])
ROW = torch.tensor([1.2, 0.4, 0.9, 1.7])
INTEGERS = torch.tensor([[5, 2, 9, 4], [7, 1, 8, 3], [6, 11, 0, 10]])


def audit(op, *args, **options):
    return check_op(op, args, raise_exception=False, **options)


def faults(op, *args, **options):
    return {finding.check for finding in audit(op, *args, **options)}


def undecided(report):
    return {each.check: each.reason for each in report.undecided}


def writing(action):
    """A kernel that returns nothing."""

    def kernel(*args):
        action(*args)

    return kernel


def in_place_dim(op, dims, x, *rest, **kwargs):
    """Right for a pointwise op of one tensor."""
    result = op(x, *rest, **kwargs)
    return result, tree_map(lambda _: dims[0], result) if result is not None else None


def batch_first(op, dims, *args, **kwargs):
    """Right for an op of one tensor that counts its dims from the end."""
    result = op(
        *(arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=True)), **kwargs
    )
    return result, tree_map(lambda _: 0, result) if result is not None else None


def by_loop(op, dims, *args, **kwargs):
    """Right for any op."""
    leaves, spec = tree_flatten(args)
    pairs = list(zip(leaves, spec.flatten_up_to(dims), strict=True))
    size = next(leaf.shape[dim] for leaf, dim in pairs if dim is not None)
    rows = [
        op(
            *tree_unflatten([leaf if dim is None else leaf.select(dim, row) for leaf, dim in pairs], spec),
            **kwargs,
        )
        for row in range(size)
    ]
    if rows[0] is None:
        return None, None
    result = tree_map(lambda *column: torch.stack(column), *rows)
    return result, tree_map(lambda _: 0, result)


def aligned(op, dims, *tensors):
    """Right for a pointwise op, but for the promotion of 0-dim tensors."""
    rank = max(t.ndim - (dim is not None) for t, dim in zip(tensors, dims, strict=True))
    moved = [
        t if dim is None else t.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - t.ndim))]
        for t, dim in zip(tensors, dims, strict=True)
    ]
    return op(*moved), 0


UNARY = "(Tensor x) -> Tensor"
BINARY = "(Tensor x, Tensor y) -> Tensor"
