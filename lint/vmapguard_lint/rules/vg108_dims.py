from pytest_vmapguard.catalog.causes import BY_NAME
from pytest_vmapguard.common.wording import count
from vmapguard_lint.events import DimsMismatch, RefusedOperand
from vmapguard_lint.rule import Context, Example, Report, Reports, rule

_HELP = {
    "in_dims": "Give `in_dims` one entry for each positional argument, with `None` for what is not mapped.",
    "out_dims": "Give `out_dims` one integer, or the structure of the result with one entry for each tensor.",
}


@rule(
    "VG108",
    "dims-mismatch",
    on=(DimsMismatch, RefusedOperand),
    summary="`in_dims` or `out_dims` does not fit the call, or code still expects its batch dim",
    why="""
    `in_dims` has one entry for each positional argument of the call, with the same nesting of tuples, lists
    and dicts; the default maps dimension 0 of them all. What it maps must be a tensor that has the dimension,
    and all mapped dimensions must have one size. Keyword arguments are never mapped. `out_dims` must fit the
    result in the same way.

    The mapped function gets one sample, which has one dim less than the batch. Where the linter knows a
    sample's rank, it reports a `dim`, an index or a layer that needs the dim which vmap took away.
    """,
    examples=Example.from_diff("""
      def step(state, dt):
          return state - dt * state

    - torch.vmap(step)(torch.randn(4, 2), 0.1)  # VG108
    + torch.vmap(step, in_dims=(0, None))(torch.randn(4, 2), 0.1)
    @@
      def centre(x):
    -     return x - x.mean(dim=1, keepdim=True)  # VG108
    +     return x - x.mean(dim=-1, keepdim=True)

      torch.vmap(centre)(torch.randn(4, 2))
    """),
)
def dims(event: DimsMismatch | RefusedOperand, context: Context) -> Reports:
    if isinstance(event, DimsMismatch):
        yield Report(f"`{event.option}` {event.problem}", _HELP[event.option])
    elif event.cause == "batch-dim":
        has = count(event.rank or 0, "dim")
        message = (
            f"{event.operation} needs {event.demand}, but under vmap it gets one sample, which has {has}"
        )
        yield Report(message, BY_NAME[event.cause].remedy)
