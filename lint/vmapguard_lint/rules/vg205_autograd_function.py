from pytest_vmapguard.catalog.causes import BY_NAME
from vmapguard_lint.events import FunctionApply
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG205",
    "function-without-vmap",
    on=FunctionApply,
    summary="An `autograd.Function` without `setup_context` or a vmap rule",
    why="""
    Under any `torch.func` transform, an `autograd.Function` needs a `forward` that takes no `ctx`, and a
    separate `setup_context`. Under vmap, `jacfwd` and `hessian` it also needs `generate_vmap_rule = True` or
    a `vmap` static method. Without them `apply` raises, even on unbatched arguments.
    """,
    examples=Example.from_diff("""
      class Reverse(torch.autograd.Function):
    +     generate_vmap_rule = True
    +
          @staticmethod
    -     def forward(ctx, x):
    +     def forward(x):
              return x.clone()
    +
    +     @staticmethod
    +     def setup_context(ctx, inputs, output):
    +         pass

          @staticmethod
          def backward(ctx, gradient):
              return -gradient

    - torch.vmap(Reverse.apply)(torch.randn(4, 3))  # VG205
    + torch.vmap(Reverse.apply)(torch.randn(4, 3))
    """),
)
def autograd_function(event: FunctionApply, context: Context) -> Reports:
    if event.lacks == "vmap":
        yield Report(f"`{event.name}` has no vmap rule", BY_NAME["function-vmap"].remedy)
    else:
        yield Report(
            f"`{event.name}` has no `setup_context`, which `torch.func` transforms need",
            BY_NAME["function-setup-context"].remedy,
        )
