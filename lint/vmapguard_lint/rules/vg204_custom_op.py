from pytest_vmapguard.catalog import remedy
from vmapguard_lint.events import CustomOpCall
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG204",
    "custom-op-without-rule",
    on=CustomOpCall,
    summary="A custom op without `register_vmap` anywhere in the project",
    why="""
    A custom op has no batching rule until you register one; `torch.Tag.pointwise` is not one. vmap then runs
    it once for each sample, and says so only on the C++ stderr. If the op mutates an argument, or returns
    anything but tensors, the call raises.

    A rule in any file of the project counts. A `CompositeImplicitAutograd` kernel helps only under `grad`.
    """,
    examples=Example.from_diff("""
      @torch.library.custom_op("vg204::centre", mutates_args=())
      def centre(x: torch.Tensor) -> torch.Tensor:
          return x - x.mean(-1, keepdim=True)

    - torch.vmap(centre)(torch.randn(4, 3))  # VG204
    + @centre.register_vmap
    + def _(info, in_dims, x):
    +     return centre(x.movedim(in_dims[0], 0)), 0
    +
    + torch.vmap(centre)(torch.randn(4, 3))
    """),
)
def custom_op(event: CustomOpCall, context: Context) -> Reports:
    outcome = "vmap runs it once for each sample" if event.can_loop else "it raises under vmap"
    yield Report(f"`{event.op}` has no batching rule, so {outcome}", remedy(event.op))
