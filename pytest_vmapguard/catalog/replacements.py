"""Expressions that compute what an op does, from ops that vmap can batch. The tests run each pair."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Replacement:
    ops: str
    """The ops that it avoids, without `aten::`. A name without an overload stands for all of them."""
    slow: str
    fast: str
    proviso: str = ""


REPLACEMENTS = (
    Replacement("equal", "torch.equal(x, y)", "(x == y).all()"),
    Replacement(
        "isclose",
        "torch.isclose(x, y, rtol, atol)",
        "(x - y).abs() <= atol + rtol * y.abs()",
        "for finite values",
    ),
    Replacement(
        "allclose",
        "torch.allclose(x, y, rtol, atol)",
        "((x - y).abs() <= atol + rtol * y.abs()).all()",
        "for finite values",
    ),
    Replacement("isin", "torch.isin(index, labels)", "(index.unsqueeze(-1) == labels).any(-1)"),
    Replacement(
        "bincount",
        "index.bincount(minlength=n)",
        "index.new_zeros(n).scatter_add(0, index, torch.ones_like(index))",
        "where n exceeds every index",
    ),
    Replacement(
        "histc",
        "x.histc(n, low, high)",
        "x.new_zeros(n).scatter_add(0, ((x - low) / (high - low) * n).long().clamp(0, n - 1), "
        "((low <= x) & (x <= high)).to(x.dtype))",
        "with x flattened",
    ),
    Replacement(
        "quantile",
        "x.quantile(q)",
        "torch.lerp(*x.sort().values[[int(at := q * (len(x) - 1)), math.ceil(at)]], at % 1)",
        "with x flattened and free of NaN",
    ),
    Replacement("masked_fill.Tensor", "x.masked_fill(mask, value)", "torch.where(mask, value, x)"),
    Replacement(
        "masked_scatter masked_scatter_backward",
        "x.masked_scatter(mask, y)",
        "torch.where(mask, y[(mask.cumsum(0) - 1).clamp(min=0)], x)",
        "with all three flattened",
    ),
    Replacement("take", "matrix.take(index)", "matrix.flatten()[index]"),
    Replacement("put", "x.put(index, y)", "x.flatten().scatter(0, index, y).view_as(x)"),
    Replacement("fill", "torch.fill(x, 0.5)", "torch.full_like(x, 0.5)"),
    Replacement(
        "fill_diagonal_",
        "matrix.fill_diagonal_(0.5)",
        "matrix.masked_fill(torch.eye(*matrix.shape, dtype=torch.bool, device=matrix.device), 0.5)",
    ),
    Replacement(
        "index_add",
        "x.index_add(0, index, y)",
        "x.index_put((index,), y, accumulate=True)",
    ),
    Replacement("index_select index_select_backward", "x.index_select(0, index)", "x[index]"),
    Replacement(
        "index_fill",
        "x.index_fill(0, index, value)",
        "x.index_put((index,), value)",
        "with value a tensor of the dtype of x",
    ),
    Replacement(
        "block_diag",
        "torch.block_diag(a, b)",
        "torch.cat([F.pad(a, (0, b.shape[1])), F.pad(b, (a.shape[1], 0))])",
        "for matrices",
    ),
    Replacement(
        "index_reduce",
        'x.index_reduce(0, index, y, "amax")',
        'x.scatter_reduce(0, index, y, "amax")',
        "with index expanded to the shape of y",
    ),
    Replacement(
        "repeat_interleave.Tensor",
        "x.repeat_interleave(repeats)",
        "x[torch.searchsorted(repeats.cumsum(0), torch.arange(total), right=True)]",
        "where the repeats of every sample add up to total",
    ),
    Replacement(
        "searchsorted.Scalar",
        "torch.searchsorted(edges, 0.5)",
        "torch.searchsorted(edges, torch.tensor([0.5]))[0]",
    ),
    Replacement("narrow.Tensor", "x.narrow(0, start, 2)", "x.index_select(0, start + torch.arange(2))"),
    Replacement("column_stack", "torch.column_stack([x, y])", "torch.stack([x, y], dim=1)", "for vectors"),
    Replacement("diagflat", "torch.diagflat(x)", "torch.diag_embed(x.flatten())"),
    Replacement("vander", "torch.vander(x, n)", "x.unsqueeze(-1) ** torch.arange(n - 1, -1, -1)"),
    Replacement(
        "renorm",
        "matrix.renorm(2, 0, high)",
        "matrix * (high / matrix.norm(dim=1, keepdim=True)).clamp(max=1)",
    ),
    Replacement(
        "unfold_backward",
        "x.unfold(0, size, step)",
        "x[torch.arange(0, len(x) - size + 1, step)[:, None] + torch.arange(size)]",
    ),
    Replacement("cummaxmin_backward", "x.cummax(0).values", "x.gather(0, x.cummax(0).indices)"),
    Replacement(
        "stft",
        "torch.stft(x, size, step, window=window, center=False, return_complex=True)",
        "torch.fft.rfft(x.unfold(-1, size, step) * window).mT",
    ),
    Replacement("matrix_exp", "torch.matrix_exp(matrix)", "torch.linalg.matrix_exp(matrix)"),
    Replacement("linalg_lu", "torch.linalg.lu(matrix)", "torch.lu_unpack(*torch.linalg.lu_factor(matrix))"),
    Replacement(
        "lu_solve", "torch.lu_solve(matrix, lu, pivots)", "torch.linalg.lu_solve(lu, pivots, matrix)"
    ),
    Replacement(
        "special_log_ndtr",
        "torch.special.log_ndtr(x)",
        "torch.special.ndtr(x).log()",
        "unless x lies far in the lower tail",
    ),
    Replacement(
        "special_chebyshev_polynomial_t",
        "torch.special.chebyshev_polynomial_t(x, n)",
        "(n * x.acos()).cos()",
        "for x from -1 to 1",
    ),
    Replacement("mish_backward", "F.mish(x)", "x * F.softplus(x).tanh()"),
    Replacement(
        "rrelu rrelu_with_noise rrelu_with_noise_backward",
        "F.rrelu(x, low, high)",
        "F.leaky_relu(x, (low + high) / 2)",
        "outside training",
    ),
    Replacement(
        "bilinear _trilinear", "F.bilinear(x, y, weight)", 'torch.einsum("...i,oij,...j->...o", x, weight, y)'
    ),
    Replacement(
        "pdist _pdist_forward _pdist_backward",
        "F.pdist(matrix)",
        "torch.sub(*matrix[torch.triu_indices(len(matrix), len(matrix), 1)]).norm(dim=-1)",
    ),
    Replacement(
        "embedding_bag _embedding_bag _embedding_bag_forward_only _embedding_bag_backward",
        "F.embedding_bag(bags, matrix)",
        "F.embedding(bags, matrix).mean(1)",
        "for bags of one length",
    ),
    Replacement(
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d "
        "_upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward "
        "_upsample_nearest_exact3d_backward",
        'F.interpolate(image, scale_factor=2, mode="nearest-exact")',
        'F.interpolate(image, scale_factor=2, mode="nearest")',
        "for a whole scale factor",
    ),
    Replacement(
        "kl_div", 'F.kl_div(x, target, reduction="sum")', "(torch.xlogy(target, target) - target * x).sum()"
    ),
    Replacement(
        "soft_margin_loss soft_margin_loss_backward",
        "F.soft_margin_loss(x, sign)",
        "F.softplus(-sign * x).mean()",
    ),
    Replacement(
        "margin_ranking_loss",
        "F.margin_ranking_loss(x, y, sign, margin)",
        "(margin - sign * (x - y)).relu().mean()",
    ),
    Replacement(
        "triplet_margin_loss",
        "F.triplet_margin_loss(x, y, z, margin)",
        "F.triplet_margin_with_distance_loss(x, y, z, margin=margin)",
    ),
    Replacement(
        "rnn_tanh_cell",
        "torch.rnn_tanh_cell(x_t, h, w_ih, w_hh)",
        "(F.linear(x_t, w_ih) + F.linear(h, w_hh)).tanh()",
    ),
    Replacement(
        "rnn_relu_cell",
        "torch.rnn_relu_cell(x_t, h, w_ih, w_hh)",
        "(F.linear(x_t, w_ih) + F.linear(h, w_hh)).relu()",
    ),
)

_BY_OP = {f"aten::{op}": replacement for replacement in REPLACEMENTS for op in replacement.ops.split()}


def replacement_for(op: str) -> Replacement | None:
    return _BY_OP.get(op) or _BY_OP.get(op.partition(".")[0])
