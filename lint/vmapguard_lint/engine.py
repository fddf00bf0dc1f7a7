"""From files to findings: start modules, events, rules."""

from collections.abc import Iterator
from typing import Any

from vmapguard_lint.findings import Finding, Span
from vmapguard_lint.project import Project
from vmapguard_lint.registry import load_rules
from vmapguard_lint.rule import Context


def _span(spot: Any) -> Span:
    from libcst.metadata import MetadataWrapper, PositionProvider

    at = MetadataWrapper(spot.module.tree, unsafe_skip_copy=True).resolve(PositionProvider)[spot.node]
    return Span(spot.module.path, at.start.line, at.start.column + 1, at.end.line, at.end.column + 1)


def check(project: Project, catalog: Any) -> Iterator[Finding]:
    from vmapguard_lint.flow import analyse

    rules = load_rules().values()
    for module in project.modules:
        for event in analyse(project, [module], catalog, ()).events:
            for rule in rules:
                if isinstance(event, rule.on):
                    for report in rule.check(event, Context(project, catalog)):
                        yield Finding(_span(event.spot), rule.code, report.message, report.help)


def lint_folder(root: Any, torch_version: str = "2.13") -> list[Finding]:
    from pytest_vmapguard import catalog

    return sorted(set(check(Project(root), catalog.load(torch_version))))
