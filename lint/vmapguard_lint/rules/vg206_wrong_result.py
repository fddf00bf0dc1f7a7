from pytest_vmapguard.catalog import wrong_remedy
from vmapguard_lint.events import WrongResult
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG206",
    "wrong-result",
    on=WrongResult,
    summary="A call that this torch computes wrongly under vmap",
    why="""
    A few of torch's batching rules give other numbers than a loop, and raise no error. The catalog has them
    for your version of torch, from a comparison of each op with the loop under each nesting of transforms.

    `pytest --vmapguard-verify` finds such faults as the code runs, also in rules that the catalog lacks.
    """,
    examples=Example.from_diff("""
      anchors = torch.eye(3)

      def distances(points):
    -     return torch.cdist(points, anchors)  # VG206
    +     return torch.linalg.vector_norm(points[:, None] - anchors, dim=-1)

      torch.func.jacrev(distances)(torch.randn(4, 3))
    """),
)
def wrong_result(event: WrongResult, context: Context) -> Reports:
    what = "derivative" if event.backward else "result"
    yield Report(
        f"Under `{event.nesting}`, torch {context.catalog.version} can get the {what} of `{event.spelling}` "
        f"wrong without any error, through its rule for `{event.op}`",
        wrong_remedy(event.op),
    )
