from vmapguard_lint.events import DimsMismatch
from vmapguard_lint.rule import Context, Example, Report, Reports, rule

_HELP = {
    "in_dims": "Give `in_dims` one entry for each positional argument, with `None` for what is not mapped.",
    "out_dims": "Give `out_dims` one integer, or the structure of the result with one entry for each tensor.",
}


@rule(
    "VG108",
    "dims-mismatch",
    on=DimsMismatch,
    summary="`in_dims` or `out_dims` does not fit the call",
    why="""
    `in_dims` has one entry for each positional argument of the call, with the same nesting of tuples, lists
    and dicts; the default maps dimension 0 of them all. What it maps must be a tensor that has the dimension,
    and all mapped dimensions must have one size. Keyword arguments are never mapped. `out_dims` must fit the
    result in the same way.
    """,
    examples=Example.from_diff("""
      def step(state, dt):
          return state - dt * state

    - torch.vmap(step)(torch.randn(4, 2), 0.1)  # VG108
    + torch.vmap(step, in_dims=(0, None))(torch.randn(4, 2), 0.1)
    """),
)
def dims(event: DimsMismatch, context: Context) -> Reports:
    yield Report(f"`{event.option}` {event.problem}", _HELP[event.option])
