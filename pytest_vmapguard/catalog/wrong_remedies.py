"""What to do about a batching rule that gives another result than the loop."""

from pytest_vmapguard.catalog.causes import BY_NAME

_CORRECT = "Call `pytest_vmapguard.batching.repair()` at start-up, which corrects the rule."
_BY_OP = {
    "aten::linalg_lu_solve": "Or take derivatives of det, slogdet and solve in reverse mode alone: "
    "`jacrev(f)` for `jacfwd(f)`, and `jacrev(jacrev(f))` for `hessian(f)`.",
    "aten::_cdist_backward": "Or write the distances out: "
    "`torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], ord=p, dim=-1)`.",
    "aten::index_fill": "Or write `torch.where(mask, value, x)`.",
    "aten::index": "Or index with `*mask.nonzero(as_tuple=True)` in place of the mask.",
    **dict.fromkeys(
        ("aten::index_put", "aten::_index_put_impl"),
        "Or move the indexed dims to the front with `movedim`, so that no slice comes before an index.",
    ),
    "aten::index_select": "Or give the index a dim: `index.reshape(1)`.",
    "aten::unfold": "Or give the sample a dim first: `x.reshape(1).unfold(...)`.",
    "higher_order::cond": "Or compute both branches, and choose with `torch.where(pred, a, b)`.",
}
_BY_OWNER = {
    "torch": "Compute this call in a loop, or with other ops, and report the fault to PyTorch.",
    "vmapguard": "If the op is yours, its one-line rule does not fit it: write one with "
    "`torch.library.register_vmap`. If it is torch's, leave it out of `repair(...)` and report the fault "
    "to pytest-vmapguard.",
    "user": "In the rule, move each batch dim to the front (an in_dim may be None), align the ranks behind "
    "it, shift non-negative dim arguments by one, reduce over no batch dim, and return where the batch dim "
    "of each output is.",
}


def wrong_remedy(op: str, owner: str = "torch", *, autocast: bool = False) -> str:
    """`owner` is as in `Mismatch`."""
    if owner != "torch":
        return _BY_OWNER[owner]
    if autocast:
        return BY_NAME["autocast"].remedy
    other_way = _BY_OP.get(op.partition(".")[0].removesuffix("_"))
    return f"{_CORRECT} {other_way}" if other_way else _BY_OWNER[owner]
