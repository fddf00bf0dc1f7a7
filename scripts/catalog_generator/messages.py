"""Reads torch's errors. One that is not listed here is put down to an odd sample."""

import re

from pytest_vmapguard.catalog.outcomes import Cause

OP = re.compile(r"aten::\w+(?:\.\w+)?")

CAUSES = {
    "calling .item() on a Tensor": Cause.ITEM,
    "data-dependent control flow": Cause.CONTROL_FLOW,
    "Cannot access data pointer": Cause.ITEM,
    "dynamic shape": Cause.DYNAMIC_SHAPE,
    "return a differently shaped": Cause.DYNAMIC_SHAPE,
    "positive num_classes": Cause.DYNAMIC_SHAPE,
    "requires the `output_size` argument": Cause.DYNAMIC_SHAPE,
    "randomness error mode": Cause.RANDOMNESS,
    "different inplace randomness": Cause.RANDOMNESS,
    "same randomness with a batched tensor": Cause.RANDOMNESS,
    "do not yet support calling random operations": Cause.RANDOMNESS,
    "updated in place, were not batched": Cause.RUNNING_STATS,
    "would mutate a captured Tensor": Cause.RUNNING_STATS,
    "is not possible because there exists a Tensor": Cause.UNBATCHED_WRITE,
    "doesn't match the broadcast shape": Cause.UNBATCHED_WRITE,
    "Batching rule not implemented for": Cause.NO_RULE,
    "we do not yet support aten::": Cause.NO_RULE,
    "allclose isn't supported": Cause.NO_RULE,
    "does not yet have a batching rule": Cause.NO_RULE,
    "Cannot access storage of Batched": Cause.UNSUPPORTED,
    "Can't detach views in-place": Cause.UNSUPPORTED,
    "must override the setup_context": Cause.AUTOGRAD,
    "called inside a functorch transform": Cause.AUTOGRAD,
    "inside of a function being transformed": Cause.AUTOGRAD,
    "under vmap transform is not allowed": Cause.AUTOGRAD,
}


def cause_of(message: str) -> Cause | None:
    return next((cause for words, cause in CAUSES.items() if words in message), None)
