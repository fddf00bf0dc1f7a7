from pytest_vmapguard.catalog.causes import BY_NAME
from vmapguard_lint.events import TruthTest
from vmapguard_lint.project.spans import Fix
from vmapguard_lint.rule import Context, Example, Report, Reports, rule

_HELP = {
    "while": "Loop a fixed number of times, and freeze the samples that are done with `torch.where`.",
    "assert": "Check the whole batch before or after the vmap call.",
    "and": "Combine masks with `&`, or choose between values with `torch.where`.",
    "or": "Combine masks with `|`, or choose between values with `torch.where`.",
    "not": "Negate a mask with `~`.",
    "chain": "Write `(low < x) & (x < high)`.",
    "min": "Use `torch.minimum`, `clamp` or `amin`.",
    "max": "Use `torch.maximum`, `clamp` or `amax`.",
    "sorted": "Use `torch.sort`.",
    "any": "Use the tensor's `.any()`, and keep the result a tensor.",
    "all": "Use the tensor's `.all()`, and keep the result a tensor.",
}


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
    examples=Example.from_diff("""
      def huber(residual):
          size = residual.abs()
    -     if size < 1:  # VG101
    -         return 0.5 * size**2
    -     return size - 0.5
    +     return torch.where(size < 1, 0.5 * size**2, size - 0.5)

      torch.vmap(huber)(torch.randn(8))
    """),
)
def control_flow(event: TruthTest, context: Context) -> Reports:
    if event.kind == "distribution":
        yield Report(
            f"{event.construct} tests a batched value, which vmap cannot do",
            "If that is the check of its arguments, pass `validate_args=False`.",
        )
        return
    yield Report(
        f"{event.construct} needs one truth value, but a batched tensor has one for each sample",
        _HELP.get(event.kind, BY_NAME["control-flow"].remedy),
    )


@control_flow.fix(
    "turns an `if`/`elif` chain of returns into `torch.where`, which computes every branch for every "
    "sample. So the branches must have one shape, and be made of ops that have a finite derivative "
    "everywhere: a `sqrt`, a `log`, an `exp` or a division by a variable gets no fix. The result has the "
    "dtype that stacking the results of a loop gives. An input that is infinite or NaN can still reach "
    "the gradient through a branch that is not taken."
)
def _fix(event: TruthTest, context: Context) -> Fix | None:
    from vmapguard_lint.fixes.where import use_where

    return use_where(event, context)
