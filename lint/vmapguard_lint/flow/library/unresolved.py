"""Calls that cannot be followed."""

from vmapguard_lint.flow.containers import forget_order
from vmapguard_lint.flow.hierarchy import external_base
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import Class, Either, Instance, Invocation
from vmapguard_lint.flow.values import UNKNOWN, Const, Dict, Seq, Value


def call(m: Machine, given: Invocation, *, may_change_arguments: bool = False) -> Value:
    m.use(*given.values)
    for value in given.values:
        if isinstance(value, Class):
            value.is_altered = True
        elif isinstance(value, Instance) or may_change_arguments:
            forget_state(value)
    m.last_returns = []
    return m.unknown()


def forget_state(root: Value) -> None:
    """Drop what unseen code may have changed: flags, modes, settings and the lengths of containers."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if isinstance(value, Instance):
            if external_base(value).startswith("torch.nn.") and "Norm" in external_base(value):
                value.constructor = None  # As replace_all_batch_norm_modules_ would.
            value.attributes.update({k: UNKNOWN for k, v in value.attributes.items() if isinstance(v, Const)})
            pending += value.attributes.values()
        elif isinstance(value, (Seq, Dict)):
            pending += value.members
            if not value.members and (isinstance(value, Dict) or value.kind != "tuple"):
                forget_order(value, UNKNOWN)
        elif isinstance(value, Either):
            pending += value.options
