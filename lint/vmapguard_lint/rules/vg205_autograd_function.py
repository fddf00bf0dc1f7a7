from vmapguard_lint.events import FunctionApply
from vmapguard_lint.rule import Context, Example, Report, Reports, rule

_ADD_RULE = "set `generate_vmap_rule = True` if it uses only torch ops, or else write a `vmap` static method."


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
        yield Report(f"`{event.name}` has no vmap rule", f"In the class, {_ADD_RULE}")
    else:
        yield Report(
            f"`{event.name}` has no `setup_context`, which `torch.func` transforms need",
            f"Move `ctx` from `forward` to `setup_context(ctx, inputs, output)`. For vmap, {_ADD_RULE}",
        )
