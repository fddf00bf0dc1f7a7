"""CPU seconds that `check_op` takes on typical ops, beside `torch.library.opcheck` in the same run.

python benchmarks/audit.py
"""

import statistics
import time
import warnings

import torch
from torch import Tensor

from pytest_vmapguard import check_op
from pytest_vmapguard.batching import register_pointwise

RUNS = 5


def custom_op(kernel, mutates=()):
    op = torch.library.custom_op(f"benchmark::{kernel.__name__}", kernel, mutates_args=mutates)
    op.register_fake(lambda x, *_: None if mutates else torch.empty_like(x))
    return op


def gate(x: Tensor, y: Tensor) -> Tensor:
    return x * y.sigmoid()


def running_total(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def decay(x: Tensor) -> None:
    x.mul_(0.9)


def cases():
    pointwise = register_pointwise(custom_op(gate))
    scan = custom_op(running_total)
    scan.register_vmap(lambda info, dims, x: (scan(x.movedim(dims[0], 0)), 0))
    scan.register_autograd(lambda ctx, grad: grad.flip(-1).cumsum(-1).flip(-1))
    update = custom_op(decay, ("x",))
    update.register_vmap(lambda info, dims, x: (update(x), None))

    def tracked(*shape):
        return torch.randn(shape, requires_grad=True)

    return {
        "pointwise custom op, 8 x 16": (pointwise, (torch.randn(8, 16), torch.randn(16))),
        "pointwise custom op, 256 x 256": (pointwise, (torch.randn(256, 256), torch.randn(256))),
        "custom op with a gradient, 8 x 16": (scan, (tracked(8, 16),)),
        "mutating custom op, 8 x 16": (update, (torch.randn(8, 16),)),
        "aten::addmm with gradients": (
            torch.ops.aten.addmm.default,
            (tracked(4), tracked(8, 16), tracked(16, 4)),
        ),
    }


def cpu_seconds(audit, op, args):
    started = time.process_time()
    audit(op, args, raise_exception=False)
    return time.process_time() - started


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    audited = cases()
    op, args = next(iter(audited.values()))
    op(*args)  # torch imports Dynamo at the first call of a custom op.
    print(f"torch {torch.__version__}, median CPU seconds of {RUNS} runs")
    print(f"the first audit of a process, which sets up the guard: {cpu_seconds(check_op, op, args):.2f}")
    print(f"{'op':<36}{'check_op':>10}{'opcheck':>10}{'ratio':>8}")
    for name, (op, args) in audited.items():
        ours, theirs = (
            statistics.median(cpu_seconds(audit, op, args) for _ in range(RUNS))
            for audit in (check_op, torch.library.opcheck)
        )
        print(f"{name:<36}{ours:>10.3f}{theirs:>10.3f}{ours / theirs:>8.1f}")


if __name__ == "__main__":
    main()
