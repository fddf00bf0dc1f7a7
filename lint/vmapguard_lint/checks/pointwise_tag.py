"""Holds each op's pointwise tag, or the lack of it, against what its kernels do."""

from collections.abc import Iterator

from pytest_vmapguard.catalog import Catalog
from vmapguard_lint.checks.elements import Kind
from vmapguard_lint.checks.kernel_statements import read_kernel
from vmapguard_lint.custom_ops.index import CustomOp, op_index
from vmapguard_lint.events import Event, MissingTag, Spot, Step, WrongTag
from vmapguard_lint.project import Module, Project

_BEFORE_CUSTOM_OP_TOOK_TAGS = ("2.6", "2.7")


def judge_tags(module: Module, project: Project, catalog: Catalog) -> Iterator[Event]:
    index = op_index(project)
    for declaration in index.declarations_in(module):
        op, schema = CustomOp(declaration, index), declaration.schema
        if schema is None or not (declaration.is_pointwise or _could_take_the_tag(op, catalog)):
            continue
        spot = Spot(module, declaration.call.node)
        verdicts = [kernel and read_kernel(kernel, schema, index.names, catalog) for kernel in op.kernels]
        culprit = next((verdict.cause for verdict in verdicts if verdict and verdict.cause), None)
        if declaration.is_pointwise and culprit:
            operation = culprit.module.code(culprit.node)
            origin = Step(culprit, f"`{operation}` does not work element by element")
            yield WrongTag(spot=spot, op=op.name, operation=operation, origin=origin)
        elif (
            not declaration.is_pointwise and verdicts and all(v and v.kind is Kind.ALIGNED for v in verdicts)
        ):
            yield MissingTag(spot=spot, op=op.name, declaration=declaration.call)


def _could_take_the_tag(op: CustomOp, catalog: Catalog) -> bool:
    kind = op.declaration.kind
    takes_tags = kind == "define" or (
        kind == "custom_op" and catalog.version not in _BEFORE_CUSTOM_OP_TOOK_TAGS
    )
    is_functional = not op.mutated and set(op.returns or ()) == {"Tensor"}
    # A composite op is gone before anything reads its tags.
    return takes_tags and op.declaration.is_pointwise is False and is_functional and not op.is_composite
