"""vmap's cryptic errors, known by torch's wording, and what each one means. Imports no torch."""

import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple


class Explanation(NamedTuple):
    pattern: str
    cause: str
    remedy: str
    is_refusal: bool = True
    """False for a wrong call of vmap, as opposed to code that vmap cannot run."""
    needs_vmap_frame: bool = False
    """True for wording that torch also uses outside vmap."""


_EXPLANATIONS = (
    Explanation(
        r"data-dependent control flow|not implemented for aten::is_nonzero",
        "data-dependent control flow: each sample could take another branch",
        "Compute both sides and choose with torch.where(condition, a, b), or use torch.cond.",
    ),
    Explanation(
        r"vmap: It looks like you're calling \.item\(\)"
        r"|not implemented for aten::(item|_local_scalar_dense)\b",
        "a batched tensor is turned into one Python number, by .item(), float(), int() or use as an index",
        "Keep it a tensor: torch functions in place of math, torch.stack in place of torch.tensor([...]), "
        "and torch.gather for an index.",
    ),
    Explanation(
        r"vmap: We do not support batching operators that can \w+ dynamic shape"
        r"|vmap: Attempted to vmap over `mask`",
        "a data-dependent shape: each sample could give a result of another size",
        "Keep the shape and mask the values, with torch.where or masked_fill.",
    ),
    Explanation(
        r"When vmap-ing torch.nn.functional.one_hot",
        "a data-dependent shape: one_hot takes the number of classes from the data",
        "Pass num_classes.",
    ),
    Explanation(
        r"Cannot access data pointer of Tensor that doesn't have storage|storage of BatchedTensorImpl",
        "a batched tensor's memory is read, by .numpy(), .tolist() or an extension, and it has none",
        "Use torch functions, or wrap the code in a custom op with register_vmap.",
        needs_vmap_frame=True,
    ),
    *(
        Explanation(
            pattern,
            "a batched value is written into a tensor that is not batched",
            "Make the target from a batched tensor, as in x.new_zeros(shape), or do not write in place.",
            needs_vmap_frame=needs_vmap_frame,
        )
        for pattern, needs_vmap_frame in (
            (r"vmap: .*\(self, \*extra_args\) is not possible", False),
            (
                r"output with shape \[([\d, ]*)\] doesn't match the broadcast shape \[\d+(, \d+)*?(, )?\1\]",
                True,
            ),
        )
    ),
    Explanation(
        r"vmap: called random operation|vmap: We do not yet support calling random operations",
        "a random op, and vmap has not been told whether the samples share its numbers",
        'Pass randomness="different" or "same" to every vmap around it, or draw the numbers outside.',
    ),
    Explanation(
        r"vmap: Cannot ask for different inplace randomness|Vmap does not currently support same randomness",
        "a random op that does not fit vmap's randomness= setting",
        'Use randomness="different" with a form that is not in place, such as torch.randn_like(x).',
    ),
    Explanation(
        r"inside (of a function being transformed by )?a functorch transform"
        r"|under vmap transform is not allowed|don't yet support saved tensor hooks",
        "an autograd call that torch.func's transforms forbid",
        "Use torch.func.grad, vjp or jacrev for derivatives, .detach() for .data, and no checkpoint.",
    ),
    Explanation(
        r"it must override the setup_context staticmethod|but it does not have vmap support",
        "an autograd.Function that vmap cannot run",
        "Move ctx from forward to setup_context, and set generate_vmap_rule = True or write a vmap method.",
    ),
    Explanation(
        r"Batch norm got a batched tensor as input",
        "BatchNorm would write every sample into the same running statistics",
        "Call .eval(), set track_running_stats=False, or use GroupNorm.",
    ),
    Explanation(
        r"may have escaped from inside a function being vmapped",
        "a batched tensor has escaped from the mapped function, through a list, an attribute or a global",
        "Return it from the function instead.",
    ),
    Explanation(
        r"The fallback path does not support vmap over dims of size 0",
        "an empty batch reached an op that has no batching rule",
        "Return early for an empty batch, or give the op a rule.",
    ),
    Explanation(
        r"the fallback path doesn't work on out= or view ops",
        "an op that has no batching rule and writes to an argument or returns a view",
        "Drop out= and assign the result. For a custom op, add a rule with register_vmap.",
    ),
    Explanation(
        r"Batching rule not implemented for|vmap: we do not yet support|vmap over \S+ isn't supported"
        r"|NYI: .* inside of vmap",
        "an op that vmap has neither a rule nor a loop for",
        "`vmapguard op NAME` says what to write instead. For a custom op, add a rule with register_vmap.",
    ),
    Explanation(
        r"^vmap\(.*must only return Tensors",
        "the mapped function returns something that is not a tensor",
        "Return tensors in tuples, lists or dicts, or give that result None in out_dims.",
    ),
    Explanation(
        r"^vmap\(.*(in_dim|out_dim)|vmap: Expected all tensors to have the same size in the mapped dimension",
        "in_dims or out_dims do not fit the call",
        "Give one entry for each positional argument or result, and None for each that is not batched.",
        is_refusal=False,
    ),
)
_VMAP_MODULES = ("torch._functorch.vmap", "torch._vmap_internals")


def explain(error: BaseException) -> Explanation | None:
    """What the error means, if it or its cause is one of vmap's."""
    members = getattr(error, "exceptions", None)
    if isinstance(members, tuple):
        # Hypothesis groups the different errors that it finds. One of another kind makes the whole so.
        explanations = [explain(member) for member in members]
        return explanations[0] if all(explanations) else None
    for link in _causes(error):
        if isinstance(link, RuntimeError | ValueError):
            for explanation in _EXPLANATIONS:
                matches = re.search(explanation.pattern, str(link))
                if matches and (not explanation.needs_vmap_frame or _passed_through_vmap(link)):
                    return explanation
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _passed_through_vmap(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in _VMAP_MODULES for frame, _ in frames)
