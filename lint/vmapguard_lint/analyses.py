"""The analyses that produce events. Each starts from one module, and says which modules are worth it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vmapguard_lint import flow
from vmapguard_lint.ops import words
from vmapguard_lint.project import Module, Project, prefilter

if TYPE_CHECKING:
    from vmapguard_lint.flow.events import Event, Site
    from vmapguard_lint.rule import Context

    Seen = tuple[Iterable[Event], Iterable[Site]]

Starts = Mapping[Module, frozenset[str] | None]


@dataclass(frozen=True)
class Search:
    project: Project
    targets: Collection[Module]
    wrappers: tuple[str, ...]


@dataclass(frozen=True)
class Start:
    module: Module
    leads: frozenset[str] | None
    """The names in it that may lead to a transform, or None if any may."""
    wrappers: tuple[str, ...]


@dataclass(frozen=True)
class Analysis:
    """`starts` must work without libcst, which a run that the cache answers does not load."""

    name: str
    starts: Callable[[Search], Starts]
    run: Callable[[Start, Context], Seen]


def _reaching_a_transform(search: Search) -> Starts:
    wrappers = (name.rpartition(".")[2] for name in search.wrappers)
    starts = prefilter.reaching(search.project, [*flow.TRIGGER_WORDS, *wrappers])
    is_partial = len(search.targets) < len(search.project.modules)
    callers = words.calling_by_name(search.project, search.targets) if is_partial else []
    relevant = prefilter.depending_on(search.project, [*search.targets, *callers])
    return {module: leads for module, leads in starts.items() if module in relevant}


def _follow_batched_values(start: Start, context: Context) -> Seen:
    analysis = flow.analyse(
        context.project, [start.module], context.catalog, start.wrappers, leads=start.leads
    )
    return analysis.events, analysis.sites


def _judge_kernels(start: Start, context: Context) -> Seen:
    from vmapguard_lint.ops.tags import judge_tags

    return judge_tags(start.module, context.project, context.catalog), ()


def _find_aliases(start: Start, context: Context) -> Seen:
    from vmapguard_lint.ops.aliasing import aliased_mutations

    return aliased_mutations(start.module, context.project, context.catalog), ()


def _naming_an_old_vmap(search: Search) -> Starts:
    return {m: None for m in search.project.mentioning("functorch", "_vmap_internals") if m.mentions("vmap")}


def _find_old_vmaps(start: Start, context: Context) -> Seen:
    from vmapguard_lint.deprecations import old_vmaps

    return old_vmaps(start.module), ()


ANALYSES = (
    Analysis("flow", _reaching_a_transform, _follow_batched_values),
    Analysis("kernels", lambda search: dict.fromkeys(words.declaring(search.project)), _judge_kernels),
    Analysis("aliases", lambda search: dict.fromkeys(words.compiling(search.project)), _find_aliases),
    Analysis("imports", _naming_an_old_vmap, _find_old_vmaps),
)
