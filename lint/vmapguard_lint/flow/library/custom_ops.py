"""`torch.ops`, the project's custom ops, and its `autograd.Function`s."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import libcst as cst

from pytest_vmapguard.catalog import Outcome
from vmapguard_lint.flow.context import DIFFERENTIATING, FUNCTORCH_BATCHING, REVERSE, Context, Level, Mode
from vmapguard_lint.flow.events import CustomOpCall, FunctionApply, OpProblem, Spot, Step
from vmapguard_lint.flow.hierarchy import external_bases, find_member, is_fully_known, own_classes
from vmapguard_lint.flow.lattice import join, map_leaves, sure_levels
from vmapguard_lint.flow.library import remedies, results, tensors
from vmapguard_lint.flow.library.registry import model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Class, External, Instance, Invocation, Native
from vmapguard_lint.flow.values import FALSE, NONE, TRUE, Backward, Seq, Tensor, Value
from vmapguard_lint.ops.index import CustomOp, op_index

_CONTEXT = "torch.autograd.function.FunctionCtx"
_VMAPS = frozenset({Mode.VMAP, Mode.JACFWD})


def is_definer(value: Value) -> bool:
    return value in (External("torch.library.custom_op"), External("torch.library.triton_op"))


def defined_by(m: Machine, node: cst.FunctionDef | cst.Call) -> Value | None:
    """The op that this decorated function, or this call of `custom_op`, defines."""
    op = op_index(m.project).defined_by(m.frame.scope.module, node)
    return None if op is None else Native(partial(_call_custom, m, op))


@model("torch.library", "custom_op", "triton_op")
def _custom_op(m: Machine, call: Invocation) -> Value:
    return (defined_by(m, call.spot.node) if isinstance(call.spot.node, cst.Call) else None) or m.unknown()


def call_by_name(m: Machine, path: str, call: Invocation) -> Value:
    """Call `torch.ops.<path>`."""
    namespace, _, name = path.removesuffix(".default").partition(".")
    if namespace == "aten":
        return _call_aten(m, name, call, is_overload=path.count(".") > 1)
    op = op_index(m.project).named(f"{namespace}::{name}") if m.context.levels else None
    return m.unknown() if op is None else _call_custom(m, op, call)


def _call_aten(m: Machine, name: str, call: Invocation, is_overload: bool) -> Value:
    packet = name.partition(".")[0]
    for spelling in (f"torch.{packet}", f"torch.Tensor.{packet}"):
        if m.catalog.spelling(spelling):
            return tensors.call(m, spelling, call)
    found = [
        op for op in m.catalog.overloads(f"aten::{packet}") if not is_overload or op.name == f"aten::{name}"
    ]
    ops = [op for op in found if "out" not in op.name.partition(".")[2]]
    is_batched = any(level.mode is Mode.VMAP for level in sure_levels(*call.values))
    if ops and is_batched and not any("composite" in op.tags and m.context.has(REVERSE) for op in ops):
        event = OpProblem(
            spot=call.spot, spelling=f"torch.ops.aten.{name}", problem="fallback", op=ops[0].name
        )
        if all(op.vmap.outcome is Outcome.FALLS_BACK for op in ops):
            m.emit(event, *call.values)
        elif all(op.vmap.outcome is Outcome.RAISES for op in ops):
            m.emit(replace(event, problem="unsupported"), *call.values)
    return m.unknown()


def _call_custom(m: Machine, op: CustomOp, call: Invocation) -> Value:
    m.use(*call.values)
    returns_tensors = bool(op.returns) and all(kind == "Tensor" for kind in op.returns or ())
    # Only autograd splits a composite op into its parts before vmap sees it.
    is_split = m.context.has(DIFFERENTIATING) and op.is_composite
    is_served = op.has_vmap_rule or is_split or remedies.is_avoided(m, m.context, op.name)
    if sure_levels(*call.values) & m.context.mapping and not is_served:
        can_loop = not op.mutated and (returns_tensors or op.returns is None)
        declared = op.declaration.call
        definition = Step(Spot(declared.scope.module, declared.node), f"`{op.name}` is defined here")
        event = CustomOpCall(spot=call.spot, op=op.name, can_loop=can_loop, definitions=(definition,))
        m.emit(event, *call.values)
    if not returns_tensors:
        return m.unknown()
    return replace(results.derive(m, call.values), opaque=op.returns != ("Tensor",))


def function_apply(m: Machine, cls: Class) -> Value | None:
    is_function = external_bases(cls) == ["torch.autograd.Function"] and is_fully_known(cls)
    return Native(partial(_apply, m, cls)) if is_function else None


def _apply(m: Machine, cls: Class, call: Invocation) -> Value:
    m.use(*call.values)
    ctx = Instance(External(_CONTEXT), m.context)
    tracked = results.derive(m, call.values, replay=partial(_run_backward, m, cls, ctx, call, m.context))
    if not m.context.has(FUNCTORCH_BATCHING):  # A vmap may still batch its backward pass.
        return replace(tracked, opaque=True) if tracked.sources and not m.context.levels else m.unknown()
    generated = find_member(cls, "generate_vmap_rule") or FALSE
    has_rule = generated != FALSE or find_member(cls, "vmap") is not None
    if find_member(cls, "setup_context") is None or (m.context.has(_VMAPS) and not has_rule):
        if not (cls.is_altered or m.context.is_traced):  # Dynamo follows `forward` itself.
            lacks_context = find_member(cls, "setup_context") is None
            event = FunctionApply(
                spot=call.spot,
                name=cls.name,
                lacks="setup_context" if lacks_context else "vmap",
                definitions=tuple(Step(c.spot, f"`{c.name}` is defined here") for c in own_classes(cls)),
            )
            m.emit(event, *call.values)
        return m.unknown()
    output: Value = replace(results.derive(m, call.values, differentiable=False), opaque=True)
    sees_arguments = generated == TRUE or not m.context.mapping  # A rule of its own takes the batch off.
    undifferentiated = tuple(level for level in m.context.levels if level.mode not in DIFFERENTIATING)
    with m.within(no_grad=True, levels=undifferentiated) if sees_arguments else nullcontext():
        if sees_arguments:
            output = m.call_method(cls, "forward", _untracked(call))
        if sees_arguments or m.context.levels[-1].mode in REVERSE:
            m.call_method(
                cls, "setup_context", call.given(ctx, Seq("tuple", list(call.positional), call.rest), output)
            )
    _run_jvp(m, cls, ctx, call)
    return map_leaves(
        lambda v: replace(v, sources=tracked.sources, tape=tracked.tape) if isinstance(v, Tensor) else v,
        output,
    )


def _untracked(call: Invocation) -> Invocation:
    def bare(leaf: Value) -> Value:
        return (
            replace(leaf, sources=frozenset(), tape=(), wrapped=False) if isinstance(leaf, Tensor) else leaf
        )

    return replace(call, positional=tuple(map_leaves(bare, value) for value in call.positional))


def _run_jvp(m: Machine, cls: Class, ctx: Instance, call: Invocation) -> None:
    """Under jacfwd, a Function's own `jvp` gets batched tangents."""
    forward, batch = m.context.levels[-1], Level(Mode.VMAP, "jacfwd")
    if forward.mode is not Mode.JACFWD or find_member(cls, "jvp") is None:
        return
    step = Step(call.spot, f"`{cls.name}.jvp` gets batched tangents")
    with m.within(levels=(*m.context.levels[:-1], batch), chain=(*m.context.chain, step)):
        tangent = Tensor(levels=frozenset({batch}), maybe=m.context.mapping, origin=step)
        given = [
            tangent if isinstance(v, Tensor) and forward in v.sources else m.unknown()
            for v in call.positional
        ]
        m.call_method(cls, "jvp", Invocation(call.spot, (ctx, *given), rest=call.rest and m.unknown()))


def _run_backward(
    m: Machine, cls: Class, ctx: Instance, call: Invocation, then: Context, backward: Backward
) -> None:
    """A Function's own `backward` gets batched gradients."""
    if backward.legacy_at is not None:
        return
    step = Step(call.spot, f"`{cls.name}.backward` gets batched gradients")
    running = then.levels if then.mapping else ()
    if any(level.mode is Mode.JACREV and level in backward.wanted for level in then.levels):
        running += (Level(Mode.VMAP, "jacrev", "error"),)
    inner = replace(
        then, levels=running or (Level(Mode.VMAP, "the backward pass"),), chain=(*then.chain, step)
    )
    gradient = Tensor(levels=inner.mapping, maybe=inner.mapping, origin=step)
    with m.running(m.frame, inner):
        m.call_method(cls, "backward", Invocation(call.spot, (ctx, gradient), rest=gradient))


@model(_CONTEXT, "save_for_backward")
def _save_for_backward(m: Machine, call: Invocation) -> Value:
    m.set_attribute(
        call.get(0), "saved_tensors", Seq("tuple", list(call.positional[1:]), call.rest), call.spot
    )
    return NONE


@model("torch", "cond")
@model("torch.func", "cond")
def _cond(m: Machine, call: Invocation) -> Value:
    operands = call.get(3, "operands", default=Seq("tuple", []))
    if not isinstance(operands, Seq):
        return m.unknown()
    arguments = Invocation(call.spot, tuple(operands.items), rest=operands.rest)
    either = join(m.call(call.get(1, "true_fn"), arguments), m.call(call.get(2, "false_fn"), arguments))
    inputs = [call.get(0, "pred"), either if isinstance(either, Tensor) else NONE]
    return replace(results.derive(m, inputs, differentiable=False), maybe=m.context.mapping, opaque=True)
