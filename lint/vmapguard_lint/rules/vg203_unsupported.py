from pytest_vmapguard.catalog import remedy
from vmapguard_lint.events import OpProblem
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG203",
    "unsupported-op",
    on=OpProblem,
    summary="An op that has neither a batching rule nor a fallback",
    why="""
    The fallback takes only ops that map tensors to new tensors. One that returns a Python value, a view or a
    list of tensors raises if it has no batching rule, and some rules refuse certain arguments. Which do comes
    from the catalog for your version of torch.
    """,
    examples=Example.from_diff("""
      def same(a, b):
    -     return torch.tensor(torch.equal(a, b))  # VG203
    +     return (a == b).all()

      torch.vmap(same)(torch.ones(4, 3), torch.ones(4, 3))
    """),
)
def unsupported(event: OpProblem, context: Context) -> Reports:
    if event.problem == "unsupported":
        yield Report(
            f"{event.subject} has no batching rule for this call and no fallback, so it raises",
            remedy(event.op or event.spelling, legacy=event.legacy),
        )
