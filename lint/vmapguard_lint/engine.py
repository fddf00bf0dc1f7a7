"""Lints one project: picks the modules to start from, runs the analyses or asks the cache, and merges."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from pytest_vmapguard import catalog
from vmapguard_lint.analyses import ANALYSES, Analysis, Search, Start, Starts
from vmapguard_lint.cache import Cache
from vmapguard_lint.findings import Finding, Outcome, Site, Span, in_order, unreadable
from vmapguard_lint.project import Module, Project
from vmapguard_lint.project.parsing import with_room_for_trees
from vmapguard_lint.registry import Registry, load_registry
from vmapguard_lint.rule import Context
from vmapguard_lint.settings import Settings
from vmapguard_lint.suppressions import unsuppressed


def lint(project: Project, targets: Collection[Path], settings: Settings, registry: Registry) -> Outcome:
    """What lies in a target, or is reached through one. Call it through `with_room_for_trees`."""
    cache = Cache(project, settings, registry.files)

    def analyse() -> Outcome:
        tasks = _tasks(project, targets, settings, registry)
        return _merged([cache.outcome(f"{name} {m.path}", m, work) for name, m, work in tasks], targets)

    outcome = cache.whole_run((sorted(map(str, targets)), settings.prefilter), analyse)
    shown = unsuppressed(outcome.findings, project, targets, settings, registry.rules)
    return Outcome(tuple(in_order(shown)), outcome.sites)


def lint_folder(root: Path, torch_version: str = "2.13") -> list[Finding]:
    """The findings of every rule under `root`, whatever its settings say, and without a cache."""
    project, registry = Project(root), load_registry()
    settings = Settings(root, torch_version, frozenset(registry.rules))
    targets = {module.path for module in project.modules}
    return list(with_room_for_trees(lambda: lint(project, targets, settings, registry)).findings)


def _tasks(
    project: Project, targets: Collection[Path], settings: Settings, registry: Registry
) -> Iterator[tuple[str, Module, Callable[[], Outcome]]]:
    """Module by module, so that a tree serves all its analyses before it may be dropped."""
    starts: dict[Analysis, Starts] = dict.fromkeys(ANALYSES, dict.fromkeys(project.modules))
    if settings.prefilter:
        search = Search(project, [project.module(path) for path in targets], settings.wrappers)
        starts = {analysis: analysis.starts(search) for analysis in ANALYSES}
    for module in project.modules:
        if module.path in targets:
            yield "syntax", module, partial(_check_syntax, module)
        for analysis in ANALYSES:
            if module in starts[analysis]:
                leads = starts[analysis][module]
                start = Start(module, leads, settings.wrappers)
                name = f"{analysis.name} {None if leads is None else sorted(leads)}"
                yield name, module, partial(_analyse, analysis, start, project, settings, registry)


def _check_syntax(module: Module) -> Outcome:
    module.check_syntax()
    return Outcome(_problems(module))


def _problems(module: Module) -> tuple[Finding, ...]:
    problem = module.problem
    return (unreadable(module.path, problem.reason, problem.row, problem.column),) if problem else ()


def _analyse(
    analysis: Analysis, start: Start, project: Project, settings: Settings, registry: Registry
) -> Outcome:
    from vmapguard_lint import reporting

    context = Context(project, catalog.load(settings.torch_version))
    try:
        events, sites = analysis.run(start, context)
        findings = list(reporting.findings_of(list(events), registry.rules.values(), context))
        placed = tuple(map(reporting.placed, sites)) if settings.coverage else ()
    except Exception as error:
        reason = f"The linter failed on this file, which is its own bug: {type(error).__name__}: {error}"
        return Outcome((unreadable(start.module.path, reason),))
    return Outcome((*findings, *_problems(start.module)), placed)


def _merged(outcomes: list[Outcome], targets: Collection[Path]) -> Outcome:
    findings = (finding for outcome in outcomes for finding in outcome.findings)
    concerned = (f for f in findings if any(s.path in targets for s in (f.span, *(n.span for n in f.notes))))
    sites = (site for outcome in outcomes for site in outcome.sites if site.span.path in targets)
    return Outcome(_distinct(concerned), _best_sites(sites))


def _distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Several starts may lead to one fault. The shortest chain stands for all."""
    first: dict[tuple[Span, str, str], Finding] = {}
    for finding in in_order(findings):
        first.setdefault((finding.span, finding.code, finding.message), finding)
    return tuple(first.values())


def _best_sites(sites: Iterable[Site]) -> tuple[Site, ...]:
    """A site counts as analysed if it was from any start."""
    return tuple({(site.span, site.entry): site for site in sorted(sites)}.values())
