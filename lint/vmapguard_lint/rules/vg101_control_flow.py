from collections.abc import Iterator

from vmapguard_lint.events import TruthTest
from vmapguard_lint.rule import Context, Example, Report, rule

_HELP = {
    "`while`": "Loop a fixed number of times, and freeze the samples that are done with `torch.where`.",
    "`assert`": "Check the whole batch before or after the vmap call.",
    "`and`": "Combine masks with `&`, or choose between values with `torch.where`.",
    "`or`": "Combine masks with `|`, or choose between values with `torch.where`.",
    "`not`": "Negate a mask with `~`.",
    "a chained comparison": "Write `(low < x) & (x < high)`.",
    "the built-in `min`": "Use `torch.minimum`, `clamp` or `amin`.",
    "the built-in `max`": "Use `torch.maximum`, `clamp` or `amax`.",
    "the built-in `sorted`": "Use `torch.sort`.",
    "the built-in `any`": "Use the tensor's `.any()`, and keep the result a tensor.",
    "the built-in `all`": "Use the tensor's `.all()`, and keep the result a tensor.",
}
_OTHERWISE = "Compute both results and choose with `torch.where(condition, a, b)`, or use `torch.cond`."


@rule(
    "VG101",
    "batched-control-flow",
    on=TruthTest,
    summary="Control flow on a batched value",
    why="""
    vmap runs the function once for all samples, so Python can take only one path. A batched tensor is true
    for some samples and false for others, and vmap raises when `if`, `while`, `assert`, `and`, `or`, `not`, a
    chained comparison or the built-in `min`, `max`, `sorted`, `any` or `all` asks which.

    Tests of shapes, dtypes, flags, `None` and arguments with `in_dims=None` are fine. So is any test under
    `grad`, `jacrev` or `hessian` alone, which do not batch the function's input.
    """,
    examples=[
        Example(
            bad="""
            import torch

            def huber(residual):
                size = residual.abs()
                if size < 1:  # VG101
                    return 0.5 * size**2
                return size - 0.5

            torch.vmap(huber)(torch.randn(8))
            """,
            good="""
            import torch

            def huber(residual):
                size = residual.abs()
                return torch.where(size < 1, 0.5 * size**2, size - 0.5)

            torch.vmap(huber)(torch.randn(8))
            """,
        ),
    ],
)
def control_flow(event: TruthTest, context: Context) -> Iterator[Report]:
    if event.construct.startswith("`torch.distributions."):
        yield Report(
            f"{event.construct} tests a batched value, which vmap cannot do",
            "If that is the check of its arguments, pass `validate_args=False`.",
        )
        return
    yield Report(
        f"{event.construct} needs one truth value, but a batched tensor has one for each sample",
        _HELP.get(event.construct, _OTHERWISE),
    )
