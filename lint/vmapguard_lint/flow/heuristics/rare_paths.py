"""Branches that a working program does not take under a transform."""

import libcst as cst

from vmapguard_lint.project.syntax import dotted_name, last_statement, statements_of, walk


def is_rare(node: cst.If) -> bool:
    """Whether the body ends in an error, or sets the attribute that it tests so as to run only once."""
    statements = statements_of(node.body.body)
    if isinstance(statements[-1], cst.Raise):
        return True
    written = {name for statement in statements if "." in (name := _written(statement))}
    return bool(written) and not written.isdisjoint(map(dotted_name, walk(node.test)))


def _written(statement: cst.CSTNode) -> str:
    match statement:
        case cst.Assign([cst.AssignTarget(target)]):
            return dotted_name(target.value if isinstance(target, cst.Subscript) else target)
        case cst.Expr(cst.Call(cst.Attribute(owner, cst.Name("fill_" | "copy_")))):
            return dotted_name(owner).removesuffix(".data")
        case cst.With(body=body):
            return _written(last_statement(body))
    return ""
