"""Which op gets which rule. Ops that the installed torch lacks, or batches itself, are passed over."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_vmapguard.batching.call import Rule
from pytest_vmapguard.batching.pointwise import pointwise
from pytest_vmapguard.batching.rules import (
    copies,
    embedding_bag,
    indexing,
    linalg,
    losses,
    masking,
    recurrent,
    statistics,
)
from pytest_vmapguard.batching.rules.attention import attention
from pytest_vmapguard.batching.strategies import (
    as_plain,
    checked,
    chunked,
    composite,
    decomposed,
    elementwise,
    fold,
    leading,
    on_short_rows,
)


class Repair(NamedTuple):
    rule: Rule
    needs: tuple[str, ...]
    """The ops that the rule calls on batched tensors and that have no rule of torch's."""
    takes_empty_batch: bool = False


REPAIRS: dict[str, Repair] = {}


def _add(names: str, rule: Rule, needs: str = "") -> None:
    for name in _expand(names):
        REPAIRS[name] = Repair(rule, tuple(_expand(needs)))


def _add_pointwise(names: str, rule: Rule = elementwise) -> None:
    REPAIRS.update(dict.fromkeys(_expand(names), Repair(rule, (), takes_empty_batch=True)))


def _expand(names: str) -> Iterator[str]:
    """Full names from words such as `lerp_.Scalar,Tensor`. An empty overload is the default one."""
    for word in names.split():
        op, _, overloads = word.partition(".")
        for overload in overloads.split(","):
            yield f"aten::{op}.{overload}".rstrip(".")


# Pointwise ops, most of them in place.
_add_pointwise(
    """
    addcdiv_ addcmul_ clamp_.,Tensor clip_.,Tensor conj_physical_ div_.Scalar_mode divide_.Scalar fix_
    float_power_.Scalar,Tensor floor_divide_.Scalar,Tensor fmod_.Scalar,Tensor gelu_ heaviside_ hypot_
    igamma_ igammac_ lerp_.Scalar,Tensor negative_ nextafter_ polygamma_ pow_.Tensor
    remainder_.Scalar,Tensor square_ subtract_.Scalar,Tensor xlogy_.Scalar_Other,Tensor
    chalf _conj_physical fill.Scalar special_airy_ai special_log_ndtr subtract.Scalar
    """
)
_add_pointwise(
    """
    eq_.Scalar,Tensor ge_.Scalar,Tensor gt_.Scalar,Tensor le_.Scalar,Tensor lt_.Scalar,Tensor
    ne_.Scalar,Tensor greater_.Scalar,Tensor greater_equal_.Scalar,Tensor less_.Scalar,Tensor
    less_equal_.Scalar,Tensor not_equal_.Scalar,Tensor
    """
)
for _family, _kinds in {
    "chebyshev": "t u v w",
    "shifted_chebyshev": "t u v w",
    "hermite": "h he",
    "laguerre": "l",
    "legendre": "p",
}.items():
    for _kind in _kinds.split():
        _add_pointwise(f"special_{_family}_polynomial_{_kind}.,n_scalar,x_scalar")
_add_pointwise("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask")
_add_pointwise("isclose ldexp_", chunked(pointwise))

# Ops that torch defines in other ops.
_add("diagflat kl_div margin_ranking_loss triplet_margin_loss", chunked(composite))
_add("linalg_tensorsolve lu_solve matrix_exp norm_except_dim", chunked(composite))
_add("stft.,center", chunked(composite))
_add("fft_ihfft2 fft_ihfftn", chunked(composite), needs="_conj_physical")
_add("bilinear", composite, needs="_trilinear")
_add("ctc_loss.IntList,Tensor", composite, needs="_ctc_loss.,Tensor")
_add("multilabel_margin_loss", composite, needs="multilabel_margin_loss_forward")

# Ops with a batch dim of their own, or any number of leading dims.
_add("max_unpool2d max_unpool3d", fold("self", "indices"))
_add("affine_grid_generator", fold("theta", sizes="size"))
_add("affine_grid_generator_backward", fold("grad", sizes="size"))
for _dims in "123":  # Their kernels copy the batch to another layout and back.
    _add(f"_upsample_nearest_exact{_dims}d", chunked(fold("self")))
    _add(f"_upsample_nearest_exact{_dims}d.vec", chunked(fold("input")))
    _add(f"_upsample_nearest_exact{_dims}d_backward", fold("grad_output", sizes="input_size"))
_add("tril_ triu_", leading("self", rank=2))
_add("linalg_lu", leading("A", rank=2))
_add("ormqr", chunked(leading("self", "input2", "input3", rank=2)))
_add("segment_reduce", leading("data", "lengths", "offsets", dim="axis"))
_add("_segment_reduce_backward", leading("data", "grad", "output", "lengths", "offsets", dim="axis"))

# Rules of their own.
_add(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward",
    attention,
)
for _kernel in ("cudnn", "efficient", "flash"):
    _add(f"_scaled_dot_product_{_kernel}_attention_backward", attention)

_add("permute_copy select_copy.int slice_copy.Tensor squeeze_copy.,dim,dims", copies.view_copy)
_add("t_copy transpose_copy.int unsqueeze_copy", copies.view_copy)
_add("fill.Tensor", copies.fill)

_add("embedding_bag.,padding_idx _embedding_bag _embedding_bag_forward_only", embedding_bag.forward)
_add("_embedding_bag_backward", embedding_bag.backward)
_add("_embedding_bag_per_sample_weights_backward", embedding_bag.weights_backward)

_add("fill_diagonal_", indexing.fill_diagonal_)
_add("index_reduce index_reduce_", chunked(indexing.along_index, by="source"))
_add("index_copy_", indexing.along_index, needs="scatter_.src")
_add_pointwise("isin.Tensor_Scalar")
_add("isin.Tensor_Tensor", checked(chunked(indexing.isin, by="elements")), needs="eq_.Tensor")
_add("masked_fill.Tensor masked_fill_.Tensor", masking.masked_fill)
_add("masked_scatter", masking.masked_scatter)
_add("masked_scatter_backward", checked(chunked(decomposed(masking.masked_scatter_backward))))
_add("nonzero_static", on_short_rows(checked(chunked(indexing.nonzero_static))))
_add("put", chunked(indexing.put))
_add("scatter_.reduce,src,value,value_reduce scatter_add_", indexing.scatter_)
_add("take", chunked(indexing.take, by="index"))
_add("unfold_backward", indexing.unfold_backward)

_add("addbmm_", linalg.addbmm_, needs="baddbmm_")
_add("addmm_", linalg.addmm_, needs="baddbmm_")
_add("addmv_", linalg.addmv_, needs="baddbmm_")
_add("addr_", linalg.addr_, needs="baddbmm_")
_add("baddbmm_", linalg.baddbmm_)
_add("linalg_ldl_solve", linalg.ldl_solve)
_add("renorm", linalg.renorm)
_add("renorm_", as_plain(linalg.renorm), needs="renorm")
_add("_trilinear", linalg.trilinear)

_add("_ctc_loss.,Tensor", losses.ctc)
_add("_ctc_loss_backward.,Tensor", chunked(losses.ctc_backward))
_add("multi_margin_loss", losses.multi_margin)
_add("multi_margin_loss_backward", losses.multi_margin_backward)
_add("multilabel_margin_loss_forward", losses.multilabel_margin)
_add("multilabel_margin_loss_backward", losses.multilabel_margin_backward)
_add("soft_margin_loss", chunked(losses.soft_margin))
_add("soft_margin_loss_backward", chunked(losses.soft_margin_backward))

_add("gru_cell", checked(decomposed(recurrent.gru_cell)))
_add("lstm_cell", checked(decomposed(recurrent.lstm_cell)))
_add("rnn_relu_cell", checked(decomposed(recurrent.relu_cell)))
_add("rnn_tanh_cell", checked(decomposed(recurrent.tanh_cell)))

_add("count_nonzero", checked(chunked(decomposed(statistics.count_nonzero))))
_add("cumprod_ cumsum_", statistics.scan_)
_add("hash_tensor", statistics.reduce_dims)
_add("histc", checked(chunked(statistics.histc)), needs="eq_.Tensor")
_add("nanquantile.,scalar quantile.,scalar", chunked(statistics.quantile), needs="lerp_.Tensor")
