"""Flex attention, which runs `mask_mod` and `score_mod` under vmap, on scalar indices."""

from dataclasses import replace

from vmapguard_lint.flow.context import Level, Mode
from vmapguard_lint.flow.events import Step
from vmapguard_lint.flow.library import results
from vmapguard_lint.flow.library.entering import run_under
from vmapguard_lint.flow.library.registry import model, named_model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Function, Invocation, Native, Transformed
from vmapguard_lint.flow.values import NONE, Tensor, Value

_MODULE = "torch.nn.attention.flex_attention"
_MASK_ARGUMENTS, _SCORE_ARGUMENTS = 4, 5
_EVERY_OP = "::"


@named_model(_MODULE, "create_block_mask", "create_nested_block_mask", "create_mask")
def _create_mask(entry: str, m: Machine, call: Invocation) -> Value:
    function = call.get(0, "mask_mod", "mod_fn")
    takes_score = (
        isinstance(function, Function)
        and len(function.node.params.params) - len(function.defaults) == _SCORE_ARGUMENTS
    )
    _run(m, Transformed(entry, function, call), _SCORE_ARGUMENTS if takes_score else _MASK_ARGUMENTS)
    return Tensor(boolean=True) if entry == "create_mask" else m.unknown()


@model(_MODULE, "flex_attention")
def _flex_attention(m: Machine, call: Invocation) -> Value:
    function = call.get(3, "score_mod", default=NONE)
    if function != NONE:
        # Compiled, it becomes a part of one kernel, and no op in it loops.
        avoided = (_EVERY_OP,) if m.context.is_traced else m.context.avoided
        with m.within(is_traced=True, avoided=avoided):
            _run(m, Transformed("flex_attention", function, call), _SCORE_ARGUMENTS)
    return replace(results.derive(m, call.positional[:3]), opaque=True)


@model(_MODULE, "and_masks", "or_masks")
def _combine_masks(m: Machine, masks: Invocation) -> Value:
    return Native(
        lambda call: results.derive(m, [m.call(mask, call) for mask in masks.values], (), boolean=True)
    )


def _run(m: Machine, transformed: Transformed, count: int) -> None:
    level, spot = Level(Mode.VMAP, transformed.entry, "error"), transformed.options.spot
    batched = frozenset({level})
    # Their rank is left unknown: flex attention itself makes indexing with these scalars work.
    index = Tensor(levels=batched, maybe=batched, boolean=False, origin=Step(spot, "its indices are batched"))
    run_under(m, transformed, level, Invocation(spot, tuple(replace(index) for _ in range(count))))
