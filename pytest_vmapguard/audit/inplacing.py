"""`check_inplacing`: a function that calls mutating ops, compiled, against eager."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pytest_vmapguard.audit.call import Call, Results, Tensors, is_dense, parameter_names
from pytest_vmapguard.audit.compare import Comparison
from pytest_vmapguard.audit.findings import AuditError, Finding, Report, Undecided, Verdict, brief
from pytest_vmapguard.audit.isolation import isolated, modules
from pytest_vmapguard.errors import InputError

if TYPE_CHECKING:
    from pytest_vmapguard.dispatch.inductor import Clone

_ALIAS_REMEDY = (
    "Declare every write in mutates_args, and pass plain views of one base: "
    "the compiler does not see that .detach() or .data shares memory."
)
_CLONE_REMEDY = (
    "The compiler keeps the old base because something reads it after the op, or because it cannot tell "
    "that two arguments are apart. Finish with old values before the call, or pass a smaller base."
)


def check_inplacing(
    fn: Callable[..., Any],
    args: Sequence[Any],
    max_cloned_bytes: int = 0,
    *,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Raise `AuditError`, an AssertionError, unless compiled `fn` equals eager and clones within the budget.

    Args:
        args: The arguments. They are copied, and the copies share memory as they do.
        max_cloned_bytes: How much one call may clone, in all, to stand in for the writes of custom ops.
    """
    __tracebackhide__ = True
    # Inductor takes seconds to import, and warns about torch's own deprecations meanwhile.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from pytest_vmapguard.dispatch import inductor

    if not isinstance(max_cloned_bytes, int | float) or max_cloned_bytes < 0:
        raise InputError(f"max_cloned_bytes must be a number of bytes, not {max_cloned_bytes!r}")
    call = Call(fn, args, kwargs, parameter_names(fn))
    if not all(map(is_dense, call.given)):
        raise InputError("args holds a sparse, nested, quantized or meta tensor, which cannot be compared")
    compilation = inductor.Compilation()

    def eager(tensors: Tensors) -> Results:
        with torch.compiler.set_stance("force_eager"):
            return _observe(call, fn, tensors)

    try:
        expected = eager(call.given)
    except Exception as error:
        raise InputError(f"the eager call raises on the sample: {brief(error)}") from error
    verdicts: list[Verdict] = []
    try:
        actual = _observe(call, lambda *a, **k: compilation.run(fn, a, k), call.given)
    except Exception as error:
        remedy = "Give each custom op that returns something a fake kernel, with register_fake."
        verdicts.append(Finding("compiled-values", f"the function does not compile: {brief(error)}", remedy))
        verdicts.append(Undecided("clones", "the function does not compile"))
    else:
        if difference := Comparison(rtol, atol).difference(actual, expected, eager, call.given):
            through = (
                f" (it calls {', '.join(dict.fromkeys(ops))})" if (ops := compilation.mutating_ops) else ""
            )
            verdicts.append(
                Finding("compiled-values", f"compiled, {difference} as in eager{through}", _ALIAS_REMEDY)
            )
        verdicts += _judge_clones(compilation.clones, max_cloned_bytes)
        if not compilation.mutating_ops:
            verdicts.append(Undecided("clones", "no mutating custom op reached a compiled graph"))
    report = Report(f"check_inplacing({call.name})", ("compiled-values", "clones"), verdicts)
    if report.errors:
        raise AuditError(report)
    return report


def _observe(call: Call, fn: Callable[..., Any], tensors: Tensors) -> Results:
    """The outputs of a call on copies, and then its inputs, their bases and the buffers of its modules."""
    wants_grad = torch.is_grad_enabled() and any(slot.requires_grad for slot in call.slots)
    with isolated(call), torch.set_grad_enabled(wants_grad):
        views, bases = _aliased_copies(tensors)
        results = call.through(fn).run(views, range(len(views)))
        results |= {f"the base of {call.after(index)}": base for index, base in bases.items()}
        for module in modules(call):
            results |= {
                f"the buffer {name} after the call": buffer for name, buffer in module.named_buffers()
            }
    return results


def _aliased_copies(tensors: Tensors) -> tuple[Tensors, dict[int, Tensor]]:
    """Copies that overlap as the tensors do, and the bases of those that are views."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    memories: dict[int, Tensor] = {}
    made: dict[int, Tensor] = {}
    bases = {}
    for index, (tensor, address) in enumerate(zip(tensors, addresses, strict=True)):
        storage = tensor.untyped_storage()
        if id(tensor) in made:
            continue
        if addresses.count(address) == 1 and storage.nbytes() == tensor.nbytes:
            copy = tensor.detach().clone()
        else:
            if address not in memories:
                bases[index] = memories[address] = tensor.new_empty(0).set_(storage.clone())
            copy = (
                memories[address].view(tensor.dtype)
                if memories[address].dtype != tensor.dtype
                else memories[address]
            )
            copy = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        made[id(tensor)] = copy.requires_grad_(tensor.requires_grad)
    return tuple(made[id(tensor)] for tensor in tensors), bases


def _judge_clones(clones: Sequence["Clone"], budget: float) -> Iterator[Finding]:
    total = sum(clone.bytes for clone in clones)
    if total > budget:
        lines = [f"a compiled call clones {total} bytes, and max_cloned_bytes is {budget}:"]
        lines += [
            f"{clone.op}, argument {' and '.join(clone.arguments)}: {clone.bytes} bytes, "
            f"a base of shape {list(clone.shape)}{f', {times} times' if times > 1 else ''}"
            for clone, times in Counter(clones).items()
        ]
        yield Finding("clones", "\n".join(lines), _CLONE_REMEDY)
