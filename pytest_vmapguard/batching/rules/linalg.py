"""Matrix products and factorizations."""

from typing import Any

from torch import Tensor

from pytest_vmapguard.batching.call import Call, require


def _accumulate(call: Call, target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    # Unlike a product and a sum, this ignores the NaNs of `target` when beta is 0, as the ops do.
    return target.baddbmm_(left, right, beta=call["beta"], alpha=call["alpha"])


def addmm_(call: Call) -> Tensor:
    return _accumulate(call, call["self"], call.stacked("mat1"), call.stacked("mat2"))


def addmv_(call: Call) -> Tensor:
    # A row times a matrix is faster than a matrix times a column.
    require(call.rank("self") == call.rank("vec") == 1 and call.rank("mat") == 2)
    return _accumulate(call, call["self"][:, None], call.stacked("vec")[:, None], call.stacked("mat").mT)


def addr_(call: Call) -> Tensor:
    return _accumulate(call, call["self"], call.stacked("vec1")[..., None], call.stacked("vec2")[:, None])


def addbmm_(call: Call) -> Tensor:
    # A sum of products is one product of the matrices side by side and the matrices on top of each other.
    require(
        call.rank("batch1") == call.rank("batch2") == 3 and call.shape("batch1")[0] == call.shape("batch2")[0]
    )
    left = call.stacked("batch1").transpose(1, 2).flatten(2, 3)
    return _accumulate(call, call["self"], left, call.stacked("batch2").flatten(1, 2))


def baddbmm_(call: Call) -> Tensor:
    target, batch1, batch2 = call["self"], call.folded("batch1"), call.folded("batch2")
    if target.is_contiguous():
        return _accumulate(call, target.flatten(0, 1), batch1, batch2)
    result = _accumulate(call, target.flatten(0, 1).clone(), batch1, batch2)
    return call.stacked("self").copy_(call.unfold(result))


def trilinear(call: Call) -> Any:
    """The batch becomes a new first dim of the product, which an unbatched factor is expanded along."""
    total = call.rank("i1") + len(call["expand1"])
    changes: dict[str, Any] = {"unroll_dim": call["unroll_dim"] + 1}
    for name in ("expand1", "expand2", "expand3", "sumdim"):
        require(all(-total <= dim < total for dim in call[name]))
        changes[name] = [dim % total + 1 for dim in call[name]]
    for factor in "123":
        if f"i{factor}" not in call.batched:
            changes[f"expand{factor}"].insert(0, 0)
    return call.run(**changes)


def ldl_solve(call: Call) -> Any:
    require(call.rank("LD") == call.rank("pivots") + 1 and min(call.rank("LD"), call.rank("B")) >= 2)
    rank = max(call.rank("LD"), call.rank("B"))
    return call.run(
        LD=call.at_rank("LD", rank), pivots=call.at_rank("pivots", rank - 1), B=call.at_rank("B", rank)
    )


def renorm(call: Call) -> Tensor:
    """Each slice along `dim` is scaled by itself, so those of all the samples can stand in one row."""
    require(call.rank("self") >= 2)
    dim = call.dim("self", call["dim"])
    if dim == 1:
        return call.unfold(call.run(self=call.folded("self"), dim=0))
    return call.unfold(call.run(self=call["self"].movedim(dim, 1).flatten(0, 1), dim=0)).movedim(1, dim)
