"""Lints one project: picks the modules to start from, runs the analyses or asks the cache, and merges."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from pytest_vmapguard import catalog
from vmapguard_lint.driver.analyses import ANALYSERS, Analyser, Search, Start, Starts
from vmapguard_lint.driver.cache import Cache
from vmapguard_lint.driver.lint_findings import Coverage, LintFinding, LintOutcome, in_order, unreadable
from vmapguard_lint.driver.registry import Registry, load_registry
from vmapguard_lint.driver.settings import LintSettings
from vmapguard_lint.driver.suppressions import unsuppressed
from vmapguard_lint.project import Module, Project
from vmapguard_lint.project.parsing import with_room_for_trees
from vmapguard_lint.project.spans import Span
from vmapguard_lint.rule import Context


def lint(
    project: Project, targets: Collection[Path], settings: LintSettings, registry: Registry
) -> LintOutcome:
    """What lies in a target, or is reached through one. Call it through `with_room_for_trees`."""
    cache = Cache(project, settings, registry.files)

    def analyse() -> LintOutcome:
        tasks = _tasks(project, targets, settings, registry)
        return _merged([cache.outcome(f"{name} {m.path}", m, work) for name, m, work in tasks], targets)

    outcome = cache.whole_run((sorted(map(str, targets)), settings.prefilter), analyse)
    shown = unsuppressed(outcome.findings, project, targets, settings, registry.rules)
    return LintOutcome(tuple(in_order(shown)), outcome.sites)


def lint_folder(root: Path, torch_version: str = "2.13") -> list[LintFinding]:
    """The findings of every rule under `root`, whatever its settings say, and without a cache."""
    project, registry = Project(root), load_registry()
    settings = LintSettings(root, torch_version, frozenset(registry.rules))
    targets = {module.path for module in project.modules}
    return list(with_room_for_trees(lambda: lint(project, targets, settings, registry)).findings)


def _tasks(
    project: Project, targets: Collection[Path], settings: LintSettings, registry: Registry
) -> Iterator[tuple[str, Module, Callable[[], LintOutcome]]]:
    """Module by module, so that a tree serves all its analyses before it may be dropped."""
    starts: dict[Analyser, Starts] = dict.fromkeys(ANALYSERS, dict.fromkeys(project.modules))
    if settings.prefilter:
        search = Search(project, [project.module(path) for path in targets], settings.wrappers)
        starts = {analyser: analyser.starts(search) for analyser in ANALYSERS}
    for module in project.modules:
        if module.path in targets:
            yield "syntax", module, partial(_check_syntax, module)
        for analyser in ANALYSERS:
            if module in starts[analyser]:
                trigger_names = starts[analyser][module]
                start = Start(module, trigger_names, settings.wrappers)
                name = f"{analyser.name} {None if trigger_names is None else sorted(trigger_names)}"
                yield name, module, partial(_analyse, analyser, start, project, settings, registry)


def _check_syntax(module: Module) -> LintOutcome:
    module.check_syntax()
    return LintOutcome(_problems(module))


def _problems(module: Module) -> tuple[LintFinding, ...]:
    problem = module.problem
    return (unreadable(module.path, problem.reason, problem.row, problem.column),) if problem else ()


def _analyse(
    analyser: Analyser, start: Start, project: Project, settings: LintSettings, registry: Registry
) -> LintOutcome:
    from vmapguard_lint.driver import reporting

    context = Context(project, catalog.load(settings.torch_version))
    try:
        events, sites = analyser.run(start, context)
        findings = list(reporting.findings_of(list(events), registry.rules.values(), context))
        placed = tuple(map(reporting.placed, sites)) if settings.coverage else ()
    except Exception as error:
        reason = f"The linter failed on this file, which is its own bug: {type(error).__name__}: {error}"
        return LintOutcome((unreadable(start.module.path, reason),))
    return LintOutcome((*findings, *_problems(start.module)), placed)


def _merged(outcomes: list[LintOutcome], targets: Collection[Path]) -> LintOutcome:
    findings = (finding for outcome in outcomes for finding in outcome.findings)
    concerned = (f for f in findings if any(s.path in targets for s in (f.span, *(n.span for n in f.notes))))
    sites = (site for outcome in outcomes for site in outcome.sites if site.span.path in targets)
    return LintOutcome(_distinct(concerned), _best_sites(sites))


def _distinct(findings: Iterable[LintFinding]) -> tuple[LintFinding, ...]:
    """Several starts may lead to one fault. The shortest chain stands for all."""
    first: dict[tuple[Span, str, str], LintFinding] = {}
    for finding in in_order(findings):
        first.setdefault((finding.span, finding.code, finding.message), finding)
    return tuple(first.values())


def _best_sites(sites: Iterable[Coverage]) -> tuple[Coverage, ...]:
    """A site counts as analysed if it was from any start."""
    return tuple({(site.span, site.entry): site for site in sorted(sites)}.values())
