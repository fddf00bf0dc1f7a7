from pytest_vmapguard.catalog import remedy
from pytest_vmapguard.catalog.causes import BY_NAME
from vmapguard_lint.events import UnmappableModule
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG110",
    "unmappable-module",
    on=UnmappableModule,
    summary="A module that vmap cannot run",
    why="""
    In training mode, BatchNorm updates its running statistics in place from a batched input, which raises
    unless the buffers are batched too. So does InstanceNorm with `track_running_stats=True`. Under `jacrev`,
    `jacfwd` and `hessian`, BatchNorm raises unless its buffers come in as arguments. The fused kernels of
    `RNN`, `GRU` and `LSTM` have no batching rule and cannot fall back.

    The rule follows `eval()` and `train()`, submodules, `functional_call` and `stack_module_state`. It is
    silent where the mode of the module is not known.
    """,
    examples=Example.from_diff("""
      import torch
      from torch import nn

    - net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2))
    + net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.GroupNorm(1, 2))

    - torch.vmap(net)(torch.randn(4, 2, 1, 8))  # VG110
    + torch.vmap(net)(torch.randn(4, 2, 1, 8))
    """),
)
def unmappable_module(event: UnmappableModule, context: Context) -> Reports:
    if event.updates_statistics:
        yield Report(
            f"`{event.spelling}` updates running statistics that lie outside the transform",
            BY_NAME["running-stats"].remedy,
        )
    else:
        yield Report(f"`{event.spelling}` cannot run under vmap", remedy(event.spelling))
