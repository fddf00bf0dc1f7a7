"""Calling any value."""

import libcst as cst

from vmapguard_lint.flow import library
from vmapguard_lint.flow.containers import concatenate
from vmapguard_lint.flow.hierarchy import find_member
from vmapguard_lint.flow.lattice import join_all
from vmapguard_lint.flow.library import transforms, unresolved
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import (
    Class,
    Descriptor,
    Either,
    External,
    Function,
    GeneratorManager,
    Instance,
    Invocation,
    Manager,
    Native,
    Partial,
    Transformed,
    Wrapped,
)
from vmapguard_lint.flow.protocols import items_of
from vmapguard_lint.flow.python import classes, functions, with_blocks
from vmapguard_lint.flow.values import NONE, Dict, Seq, Value


def evaluate_call(m: Machine, node: cst.Call) -> Value:
    callee = m.evaluate(node.func)
    positional, keywords, more_keywords = Seq("tuple", []), {}, False
    for arg in node.args:
        value = m.evaluate(arg.value)
        if arg.keyword is not None:
            keywords[arg.keyword.value] = value
        elif arg.star == "**":
            if isinstance(value, Dict):
                keywords.update({str(key): entry for key, entry in value.entries.items()})
            more_keywords |= not isinstance(value, Dict) or value.rest is not None
        elif arg.star:
            concatenate(positional, items_of(m, value, m.spot(arg)))
        else:
            concatenate(positional, Seq("tuple", [value]))
    return call(
        m,
        callee,
        Invocation(
            m.spot(_place(node, callee)), tuple(positional.items), keywords, positional.rest, more_keywords
        ),
    )


def call(m: Machine, callee: Value, given: Invocation) -> Value:
    match callee:
        case External():
            return library.call(m, callee.name, given)
        case Native():
            return callee.run(given)
        case Function(makes_manager=True):
            return GeneratorManager(callee, given)
        case GeneratorManager():
            return with_blocks.decorate(m, callee, given.get(0))
        case Function():
            return functions.call(m, callee, given)
        case Partial():
            return call(m, callee.function, _combined(callee.bound, given))
        case Transformed():
            return transforms.run(m, callee, given)
        case Class():
            return classes.instantiate(m, callee, given)
        case Instance():
            known = find_member(callee.cls, "__call__")
            return (
                m.call_method(callee, "__call__", given) if known else library.call_instance(m, callee, given)
            )
        case Manager():
            return Wrapped(given.get(0), callee.changes)
        case Wrapped():
            with m.within(**callee.changes):
                return call(m, callee.function, given)
        case Descriptor(kind="staticmethod"):
            return call(m, callee.function, given)
        case Either():
            with m.within(guesses=m.guess(), is_tentative=True):
                return join_all(call(m, option, given) for option in library.likely(callee) if option != NONE)
    return unresolved.call(m, given)


def _place(node: cst.Call, callee: Value) -> cst.CSTNode:
    """In a chain of methods over several lines, a call is on the line of its name, as in a traceback."""
    method = node.func
    if isinstance(callee, Partial) and isinstance(method, cst.Attribute):
        return method.attr if isinstance(method.dot.whitespace_before, cst.ParenthesizedWhitespace) else node
    return node


def _combined(bound: Invocation, given: Invocation) -> Invocation:
    positional = Seq("tuple", list(bound.positional), bound.rest)
    concatenate(positional, Seq("tuple", list(given.positional), given.rest))
    keywords, more_keywords = bound.keywords | given.keywords, bound.more_keywords or given.more_keywords
    return Invocation(given.spot, tuple(positional.items), keywords, positional.rest, more_keywords)
