"""On which devices an op's fallback happens, for the rules that report one."""

from dataclasses import dataclass, replace

from pytest_vmapguard.catalog import Outcome
from vmapguard_lint.events import OpProblem
from vmapguard_lint.rule import Context
from vmapguard_lint.tables.op_groups import ON_CUDA


@dataclass(frozen=True)
class LoopingKernel:
    op: str | None
    subject: str
    where: str = ""
    """Such as ` on the CPU`, unless it is the same on all devices."""


def looping_kernel(event: OpProblem, context: Context) -> LoopingKernel | None:
    """None if the kernels of the devices that the call may run on have batching rules."""
    if event.op not in ON_CUDA:
        return LoopingKernel(event.op, event.subject)
    devices = [event.device] if event.device else context.devices
    cuda = context.catalog.op(ON_CUDA[event.op]) if "cuda" in devices else None
    if cuda is None or (cuda.legacy if event.legacy else cuda.vmap).outcome is not Outcome.FALLS_BACK:
        return LoopingKernel(event.op, event.subject, " on the CPU") if "cpu" in devices else None
    if "cpu" in devices:
        return LoopingKernel(event.op, f"`{event.spelling}` (`{event.op}` on the CPU, `{cuda.name}` on CUDA)")
    return LoopingKernel(cuda.name, replace(event, op=cuda.name).subject, " on CUDA")
