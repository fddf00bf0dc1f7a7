"""Running a function under vmap."""

from contextlib import suppress
from dataclasses import replace

from vmapguard_lint.events import DimsMismatch, NonTensorResult, Spot, Step
from vmapguard_lint.flow.core.context import Level
from vmapguard_lint.flow.core.data import Seq, Tensor
from vmapguard_lint.flow.core.interpreter import Interpreter
from vmapguard_lint.flow.core.lattice import leaves
from vmapguard_lint.flow.core.objects import Invocation, Transformed
from vmapguard_lint.flow.core.values import NONE, OTHER, UNKNOWN, Const, Value
from vmapguard_lint.flow.models import dims
from vmapguard_lint.flow.models.entering import run_under


def in_dims_of(mapped: Transformed) -> Value:
    return mapped.options.get(0, "in_dims", default=Const(0))


def run(interp: Interpreter, mapped: Transformed, level: Level, call: Invocation) -> Value:
    interp.use(*call.values)
    batching = dims.Batching(interp, level, Step(call.spot, "its arguments are batched"))
    arguments = _lifted(batching, in_dims_of(mapped), Seq("tuple", list(call.positional), call.rest))
    # Of several possible vmaps, the program picks the one that fits its arguments.
    is_sure = not mapped.is_declared and not interp.context.callee_is_unsure
    if batching.problems and is_sure:
        interp.emit(
            DimsMismatch(
                spot=call.spot, option="in_dims", problem=batching.problems[0], chain=_callers(interp)
            )
        )
    doubt = None if dims.is_known(in_dims_of(mapped)) else "its `in_dims` is computed at run time"
    result = run_under(
        interp, mapped, level, replace(call, positional=tuple(arguments.items), rest=arguments.rest), doubt
    )
    returns, interp.last_returns = interp.last_returns, []
    if mapped.is_declared:
        return interp.unknown()
    out_dims = mapped.options.get(1, "out_dims", default=Const(0))
    for value, spot in returns or [(result, call.spot)]:
        _check_returned(
            interp, value, out_dims, spot, Step(mapped.options.spot, f"{level.name} has to stack the result")
        )
    return _lowered(replace(batching, problems=[]), out_dims, result, call.spot)


def _callers(interp: Interpreter) -> tuple[Step, ...]:
    """In a wrapper, the arguments that do not fit come from its caller."""
    calls = [(frame.called_at, frame.function) for frame in interp.frame.stack()]
    steps = [Step(spot, f"calls `{f.name}`") for spot, f in calls if spot and f and spot.node is not f.node]
    return interp.context.chain or tuple(reversed(steps))


def _lifted(batching: dims.Batching, in_dims: Value, given: Seq) -> Seq:
    if not given.members:
        batching.problems.append("has nothing to map, since keyword arguments are never mapped")
    elif in_dims == NONE or (isinstance(in_dims, Seq) and in_dims.kind == "list"):
        batching.problems.append("must be an integer or a tuple")
        in_dims = UNKNOWN
    elif all(dim == NONE for dim in leaves(in_dims)):
        batching.problems.append("maps no argument")
    try:
        arguments = dims.pair_up(in_dims, given, batching.lift)
    except dims.WrongStructure as mismatch:
        batching.problems.insert(0, str(mismatch))
        arguments = dims.pair_up(UNKNOWN, given, batching.lift)
    if len(batching.sizes) > 1:
        sizes = " and ".join(map(str, sorted(batching.sizes)))
        batching.problems.append(f"maps dimensions of different sizes, {sizes}")
    assert isinstance(arguments, Seq)
    return arguments


def _for_result(out_dims: Value, result: Value) -> Value:
    """A single tensor may have its dim in a tuple of one."""
    is_single = isinstance(result, Tensor) and isinstance(out_dims, Seq) and out_dims.kind == "tuple"
    return (
        out_dims.items[0]
        if is_single and isinstance(out_dims, Seq) and len(out_dims.items) == 1
        else out_dims
    )


def _check_returned(interp: Interpreter, result: Value, out_dims: Value, spot: Spot, entry: Step) -> None:
    def check(leaf: Value, dim: Value) -> Value:
        if dim != NONE and dims.is_known(dim) and (described := dims.non_tensor(interp, leaf)):
            interp.emit(NonTensorResult(spot=spot, described=described, chain=(*interp.context.chain, entry)))
        return leaf

    if isinstance(result, Seq) and result.kind in ("set", "iterator"):  # Neither is a pytree.
        result = OTHER
    with suppress(dims.WrongStructure):
        dims.pair_up(_for_result(out_dims, result), result, check)


def _lowered(batching: dims.Batching, out_dims: Value, result: Value, spot: Spot) -> Value:
    try:
        lowered = dims.pair_up(_for_result(out_dims, result), result, batching.lower)
    except dims.WrongStructure as mismatch:
        batching.problems.insert(0, str(mismatch))
        lowered = batching.interp.unknown()
    if batching.problems:
        batching.interp.emit(DimsMismatch(spot=spot, option="out_dims", problem=batching.problems[0]))
    return lowered
