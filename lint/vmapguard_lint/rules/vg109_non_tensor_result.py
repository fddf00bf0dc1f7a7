from pytest_vmapguard.catalog.causes import BY_NAME
from vmapguard_lint.events import NonTensorResult
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG109",
    "non-tensor-result",
    on=NonTensorResult,
    summary="A mapped function returns something that is not a tensor",
    why="""
    vmap stacks the results of all samples, so each must be a tensor, or tuples, lists, dicts and named tuples
    of tensors. A number, a string, `None` or an instance of a class that is not registered as a pytree
    raises, unless its entry in `out_dims` is `None`.
    """,
    examples=Example.from_diff("""
      def smooth(x):
    -     return x.cumsum(0), len(x)  # VG109
    +     return x.cumsum(0), len(x)

    - torch.vmap(smooth)(torch.randn(4, 6))
    + torch.vmap(smooth, out_dims=(0, None))(torch.randn(4, 6))
    """),
)
def non_tensor_result(event: NonTensorResult, context: Context) -> Reports:
    yield Report(
        f"The mapped function returns {event.described}, and vmap can stack only tensors",
        BY_NAME["non-tensor-result"].remedy,
    )
