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

    The linter reads ops from Python, and from `TORCH_LIBRARY` blocks in the project's C++ and CUDA files. An
    op that the project only gives a `register_fake` counts too.

    A rule in any file of the project counts, also one at `FuncTorchBatched` in C++. A
    `CompositeImplicitAutograd` kernel helps only under `grad`.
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
    if event.is_only_faked:
        yield Report(
            f"`{event.op}` has no batching rule in this project, so vmap loops over it or raises",
            f"{remedy(event.op)} Its definition is not in the project; `vmapguard audit` on its library "
            "shows whether that brings a rule.",
        )
    else:
        advice = _in_cpp(event) if event.in_cpp else remedy(event.op)
        yield Report(f"`{event.op}` has no batching rule, so {outcome}", advice)


def _in_cpp(event: CustomOpCall) -> str:
    namespace, _, name = event.op.partition("::")
    in_python = (
        f'It is tagged `at::Tag::pointwise`, so `pytest_vmapguard.batching.register_pointwise("{event.op}")` '
        "in Python will do as well."
        if event.is_pointwise
        else f'Or write it in Python, with `torch.library.register_vmap("{event.op}", rule)`.'
    )
    return (
        f"It is defined at {event.in_cpp}. Register a rule there with "
        f'`TORCH_LIBRARY_IMPL({namespace}, FuncTorchBatched, m) {{ m.impl("{name}", rule); }}`. {in_python}'
    )
