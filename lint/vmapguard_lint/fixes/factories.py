"""`torch.zeros(...)` to `x.new_zeros(...)`, which is batched wherever `x` is."""

import libcst as cst

from vmapguard_lint.findings import Fix
from vmapguard_lint.fixes.editing import Surroundings, add_argument, torch_name
from vmapguard_lint.flow.events import Event, UnbatchedWrite
from vmapguard_lint.project.names import Names
from vmapguard_lint.project.scopes import Application

_FACTORIES = ("zeros", "ones", "empty", "full")
_KEYWORDS = ("size", "fill_value", "dtype", "device", "layout", "pin_memory")


def use_batched_factory(event: Event, _: Surroundings) -> Fix | None:
    if not (isinstance(event, UnbatchedWrite) and event.factory and event.batched_name):
        return None
    module, node = event.factory.module, event.factory.node
    if module is not event.spot.module or not isinstance(node, cst.Call) or not node.args:
        return None
    call = Application(module.scope.holding(node), node)
    name = Names().dotted(call.scope, node.func).removeprefix("torch.")
    kind, torch = name.removesuffix("_like"), torch_name(call.scope, node)
    is_plain = all(
        arg.star != "**" and (not arg.keyword or arg.keyword.value in _KEYWORDS) for arg in node.args
    )
    if kind not in _FACTORIES or not is_plain or torch is None:
        return None
    method = f"{event.batched_name}.new_{kind}"
    edits = [module.positions.replace(node.func, method)]
    if name == kind:
        dtype, imports = _dtype_of_factory(kind, call, torch[0]), torch[1]
    elif isinstance(model := call.argument(0), cst.Name | cst.Attribute):
        dtype, imports = f"{module.positions.text(model)}.dtype", ()
        edits.append(module.positions.replace(model, f"{module.positions.text(model)}.shape"))
    else:
        return None
    # Without one, the new tensor would take the batched tensor's dtype, which may be an integer.
    if call.argument(None, "dtype") is None:
        if dtype is None:
            return None
        edits += (*imports, add_argument(module, node, f"dtype={dtype}"))
    return Fix(f"Use `{method}`", tuple(edits))


def _dtype_of_factory(kind: str, call: Application, torch: str) -> str | None:
    fill = call.argument(1, "fill_value")
    match fill.expression if isinstance(fill, cst.UnaryOperation) else fill:
        case cst.Integer() if kind == "full":
            return f"{torch}.int64"
        case cst.Name("True" | "False") if kind == "full":
            return f"{torch}.bool"
        case cst.Float() | cst.Call(cst.Name("float")) | cst.Attribute(attr=cst.Name("inf" | "nan")):
            pass
        case _ if kind == "full":
            return None
    return f"{torch}.get_default_dtype()"
