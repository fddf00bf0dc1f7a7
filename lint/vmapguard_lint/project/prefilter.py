"""Which files are worth parsing, judged from their words alone. It errs towards too many."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vmapguard_lint.project import lexing
from vmapguard_lint.project.module import Module
from vmapguard_lint.project.project import Project

_STATEMENT_START = re.compile(r"^(?=[^\s)\]}])", re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t]*(?:async[ \t]+)?(?:def|class)[ \t]+(\w+)", re.MULTILINE)
_ASSIGNED = re.compile(r"^((?:[^=\n(.:\[]*=(?!=))+)", re.MULTILINE)
_ANNOTATED = re.compile(r"^[ \t]*(\w+)[ \t]*[:\[][^=\n]*=", re.MULTILINE)
_GLOBAL = re.compile(r"\bglobal ([\w, ]+)")
_FROM_IMPORT = re.compile(r"\bfrom\b[ \t]*[\w.]+[ \t]+import\b[ \t]*(\([^)]*\)|(?:[^\n;\\]|\\\n)*)")
_IMPORTED = re.compile(r"(\w+)(?:\s+as\s+(\w+))?")
_FROM_OWN_PACKAGE = re.compile(r"from *(\.+) *import\b")
_STAR = re.compile(r"from *([\w.]+) +import *\*")


@dataclass(frozen=True)
class _Binding:
    """Top-level names, and the words of the statement that binds them."""

    names: frozenset[str]
    words: set[bytes]


class _Outline:
    def __init__(self, module: Module) -> None:
        code = lexing.code_only(module.source.text)
        self.bindings = [binding for statement in _statements(code) for binding in _bindings(statement)]
        self.used: set[str] = set()
        self.marked: set[str] = set()

    def mark_users(self, words: set[str]) -> set[str]:
        """Mark each name whose definition leads to one of the words, and return those that are new."""
        self.used |= words
        before = set(self.marked)
        while wanted := {word.encode() for word in words}:
            words = {name for b in self.bindings if not wanted.isdisjoint(b.words) for name in b.names}
            words -= self.marked
            self.marked |= words
        return self.marked - before


def reaching(project: Project, words: Iterable[str]) -> dict[Module, frozenset[str]]:
    """The modules that have one of the words or use a name that leads to one, each with those names.

    That follows wrappers, aliases and re-exports, through any number of files.
    """
    words, importers = set(words), _Importers(project)
    outlines: dict[Module, _Outline] = {}
    passed_on: dict[tuple[str, Module], set[str]] = defaultdict(set)
    pending = [(module, words, False) for module in project.mentioning(*words)]
    while pending:
        module, used, by_star = pending.pop()
        outline = outlines[module] = outlines.get(module) or _Outline(module)
        names = outline.mark_users(used) | (used if by_star else set())
        for importer in importers.of(module) if names else ():
            news = names - passed_on[_stem(module), importer]
            passed_on[_stem(module), importer] |= news
            by_star = importers.takes_all(importer, module)
            if news := {name for name in news if by_star or name.encode() in importer.code_words}:
                pending.append((importer, news, by_star))
    return {module: frozenset(outline.used | outline.marked) for module, outline in outlines.items()}


def depending_on(project: Project, modules: Iterable[Module]) -> set[Module]:
    """The modules themselves, and all that may import one of them, directly or not."""
    found = set(modules)
    if len(found) < len(project.modules):
        importers, pending = _Importers(project), list(found)
        while pending:
            news = set(importers.of(pending.pop())) - found
            found |= news
            pending += news
    return found


class _Importers:
    """Code that imports a module has the last part of its name, or else says `from . import`."""

    def __init__(self, project: Project) -> None:
        self._mentioning = cache(project.mentioning)
        self._from_package: dict[Path, list[Module]] = defaultdict(list)
        self._starred: dict[Module, set[str]] = {}
        for module in project.modules:
            for dots in set(_FROM_OWN_PACKAGE.findall(module.source.text)):
                for package in list(module.path.parents)[len(dots) - 1 : len(dots)]:
                    self._from_package[package / "__init__.py"].append(module)
            self._starred[module] = {name.rpartition(".")[2] for name in _STAR.findall(module.source.text)}

    def of(self, module: Module) -> list[Module]:
        return [*self._mentioning(_stem(module)), *self._from_package.get(module.path, ())]

    def takes_all(self, importer: Module, module: Module) -> bool:
        starred = self._starred[importer]
        return _stem(module) in starred or (module.is_package and "" in starred)


def _stem(module: Module) -> str:
    return module.name.rpartition(".")[2]


def _statements(code: str) -> Iterator[str]:
    """The top-level statements, each with its decorators and its body."""
    decorators = statement = ""
    for piece in _STATEMENT_START.split(code):
        statement += piece
        if lexing.is_continued(statement):
            continue
        if statement.startswith("@"):
            decorators += statement
        else:
            yield decorators + statement
            decorators = ""
        statement = ""
    yield decorators + statement


def _bindings(statement: str) -> Iterator[_Binding]:
    if statement.startswith(("def ", "class ", "async ", "@")):
        targets = _DEFINITION.findall(statement)[:1] + _GLOBAL.findall(statement)
    else:
        targets = [t for pattern in (_DEFINITION, _ASSIGNED, _ANNOTATED) for t in pattern.findall(statement)]
        for imported in _FROM_IMPORT.findall(statement):
            for name, alias in _IMPORTED.findall(imported):
                yield _Binding(frozenset([alias or name]), {name.encode()})
    yield _Binding(frozenset(re.findall(r"\w+", " ".join(targets))), lexing.words(statement))
