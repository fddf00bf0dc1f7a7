"""Classifies every aten overload from the dispatcher's tables and the op's schema."""

import re
from pathlib import Path

import torch
import torchgen

from pytest_vmapguard.catalog.outcomes import Cause, Outcome
from pytest_vmapguard.catalog.overloads import Handling, Op
from pytest_vmapguard.dispatch.ops import can_loop

TAGS = {
    torch.Tag.pointwise: "pointwise",
    torch.Tag.nondeterministic_seeded: "random",
    torch.Tag.dynamic_output_shape: "dynamic-shape",
    torch.Tag.data_dependent_output: "data-dependent",
}
# Every kernel that torch registers in one of these files does nothing but raise.
REFUSES_DYNAMIC = "BatchRulesDynamic.cpp"
REFUSES_RANDOM = "VmapModeRegistrations.cpp"


def classify_all() -> list[Op]:
    torch.vmap(torch.sin)(torch.ones(1))  # The first call registers a few rules from Python.
    cuda_only = _cuda_only()
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return [_classify(name, name in cuda_only) for name in names]


def _classify(name: str, cuda_only: bool) -> Op:
    packet, _, overload_name = name.removeprefix("aten::").partition(".")
    overload = getattr(getattr(torch.ops.aten, packet), overload_name or "default")
    schema = overload._schema
    kernels = dict(re.findall(r"^(\w+)(?:\[alias\])?: (.*)", torch._C._dispatch_dump(name), re.MULTILINE))
    tags = {TAGS[tag] for tag in overload.tags if tag in TAGS}
    marks = {
        "view": overload.is_view,
        "mutating": schema.is_mutable,
        "composite": "CompositeImplicitAutograd" in kernels,
        "cuda-only": cuda_only,
    }
    tags |= {tag for tag, applies in marks.items() if applies}
    return Op(name, _under_vmap(schema, kernels), _under_legacy_vmap(schema, kernels), frozenset(tags))


def _under_vmap(schema: torch.FunctionSchema, kernels: dict[str, str]) -> Handling:
    if REFUSES_RANDOM in kernels.get("FuncTorchVmapMode", ""):
        return Handling(Outcome.RAISES, Cause.OUT_ARGUMENT if _has_out(schema) else Cause.NO_RULE)
    if REFUSES_DYNAMIC in kernels.get("FuncTorchBatched", ""):
        return Handling(Outcome.RAISES, _dynamic_cause(schema))
    if "FuncTorchBatched" in kernels:
        return Handling(Outcome.RULE)
    if "FuncTorchBatchedDecomposition" in kernels or "FuncTorchDynamicLayerFrontMode" in kernels:
        return Handling(Outcome.DECOMPOSES)
    if "FuncTorchVmapMode" in kernels:
        return Handling(Outcome.DECOMPOSES if "CompositeImplicitAutograd" in kernels else Outcome.RULE)
    return _without_rule(schema)


def _under_legacy_vmap(schema: torch.FunctionSchema, kernels: dict[str, str]) -> Handling:
    if "VmapMode" in kernels:
        return Handling(Outcome.RAISES, Cause.RANDOMNESS)
    return Handling(Outcome.RULE) if "Batched" in kernels else _without_rule(schema, legacy=True)


def _dynamic_cause(schema: torch.FunctionSchema) -> Cause:
    returned = str(schema.returns[0].type)
    if returned == "bool" and len(schema.arguments) > 1:
        return Cause.NO_RULE  # A comparison such as allclose, and no test for truth.
    return {"bool": Cause.CONTROL_FLOW, "number": Cause.ITEM}.get(returned, Cause.DYNAMIC_SHAPE)


def _without_rule(schema: torch.FunctionSchema, legacy: bool = False) -> Handling:
    if not any("Tensor" in str(argument.type) for argument in schema.arguments):
        return Handling(Outcome.NEVER_BATCHED)
    if can_loop(schema, legacy):
        return Handling(Outcome.FALLS_BACK)
    return Handling(Outcome.RAISES, Cause.OUT_ARGUMENT if _has_out(schema) else Cause.NO_RULE)


def _has_out(schema: torch.FunctionSchema) -> bool:
    return any(argument.is_out for argument in schema.arguments)


def _cuda_only() -> set[str]:
    """The ops that declare a dense kernel for CUDA and none for the CPU; a CPU build registers neither."""
    declarations = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    names = set()
    for entry in declarations.read_text(encoding="utf-8").split("\n- func: ")[1:]:
        keys = set(re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", entry, re.MULTILINE))))
        if "CUDA" in keys and not any(key == "CPU" or key.startswith("Composite") for key in keys):
            names.add("aten::" + entry.partition("(")[0])
    return names
