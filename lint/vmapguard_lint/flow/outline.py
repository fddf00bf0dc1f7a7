"""Which functions of a module can lead to a transform, judged by the names that they mention."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from vmapguard_lint.project.syntax import walk

_DEFINITIONS = (cst.FunctionDef, cst.ClassDef)


@dataclass(frozen=True, eq=False)
class Item:
    """A function, or another statement outside any function."""

    node: cst.CSTNode
    classes: tuple[str, ...]
    """The names of the classes around it."""
    mentions: frozenset[str]
    binds: frozenset[str]


def words(node: cst.CSTNode) -> frozenset[str]:
    return frozenset(inner.value for inner in walk(node) if type(inner) is cst.Name)


def items_of(tree: cst.Module) -> list[Item]:
    return list(_items(tree, ()))


def widened(items: Sequence[Item], trigger_names: Collection[str]) -> set[str]:
    """The leads, and every name that is bound by an item which mentions one."""
    known = set(trigger_names)
    while (
        new := {name for item in items if not known.isdisjoint(item.mentions) for name in item.binds} - known
    ):
        known |= new
    return known


def callers_first(items: Sequence[Item]) -> list[Item]:
    """A function is best run by its callers, which know its arguments."""
    counts = Counter(name for item in items for name in item.mentions)

    def is_mentioned(item: Item) -> bool:
        name = item.node.name.value if isinstance(item.node, cst.FunctionDef) else ""
        return counts[name] > 1 or name in ("forward", "__call__")  # Calling an instance mentions neither.

    return sorted(items, key=is_mentioned)


def _items(owner: cst.CSTNode, classes: tuple[str, ...]) -> Iterator[Item]:
    for node in reversed(list(walk(owner, skip=(*_DEFINITIONS, cst.BaseSmallStatement)))[1:]):
        if isinstance(node, cst.ClassDef):
            yield Item(
                node, classes, frozenset().union(*map(words, node.bases)), frozenset({node.name.value})
            )
            yield from _items(node, (*classes, node.name.value))
        elif isinstance(node, (cst.Import, cst.ImportFrom)):
            for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
                yield Item(alias, classes, words(alias.name), words(alias.asname or alias.name))
        elif isinstance(node, (cst.FunctionDef, cst.BaseSmallStatement)):
            yield _item(node, classes)


def _item(node: cst.CSTNode, classes: tuple[str, ...]) -> Item:
    mentions, binds = set(), set(classes)
    for inner in walk(node):
        if type(inner) is cst.Name:
            mentions.add(inner.value)
        elif type(inner) is cst.AssignTarget or type(inner) is cst.AnnAssign:
            if isinstance(inner.target, cst.Attribute):
                binds.add(inner.target.attr.value)
            elif not isinstance(node, cst.FunctionDef):
                binds |= words(inner.target)
    if isinstance(node, cst.FunctionDef) and not node.name.value.startswith("__"):
        binds.add(node.name.value)
    return Item(node, classes, frozenset(mentions), frozenset(binds))
