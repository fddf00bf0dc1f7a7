from collections.abc import Iterator

from pytest_vmapguard.catalog import remedy
from vmapguard_lint.events import OpProblem
from vmapguard_lint.rule import Context, Example, Report, rule


@rule(
    "VG201",
    "fallback",
    on=OpProblem,
    summary="An op without a batching rule, which vmap runs as a loop",
    why="""
    For an op that has no batching rule, vmap calls the op once for each sample and stacks the results. The
    answer is right, and the speed is that of a Python loop or little better. In-place forms often fall back
    where the plain form does not.

    Which ops fall back comes from the catalog for your version of torch; `vmapguard op NAME` shows an entry.
    """,
    examples=[
        Example(
            bad="""
            import torch

            def shrink(x):
                return (x * 2).clamp_(-1, 1)  # VG201

            torch.vmap(shrink)(torch.randn(4, 3))
            """,
            good="""
            import torch

            def shrink(x):
                return (x * 2).clamp(-1, 1)

            torch.vmap(shrink)(torch.randn(4, 3))
            """,
        ),
    ],
)
def fallback(event: OpProblem, context: Context) -> Iterator[Report]:
    if event.problem == "fallback":
        yield Report(
            f"{event.subject} has no batching rule, so vmap runs it once for each sample",
            remedy(event.op or event.spelling, legacy=event.legacy),
        )
