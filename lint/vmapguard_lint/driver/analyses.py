"""The analyses that produce events. Each starts from one module, and says which modules are worth it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vmapguard_lint import flow
from vmapguard_lint.custom_ops import words
from vmapguard_lint.project import Module, Project, prefilter

if TYPE_CHECKING:
    from vmapguard_lint.events import Event, Site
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
    trigger_names: frozenset[str] | None
    """The names in it that may lead to a transform, or None if any may."""
    wrappers: tuple[str, ...]


@dataclass(frozen=True)
class Analyser:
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
    return {module: trigger_names for module, trigger_names in starts.items() if module in relevant}


def _follow_batched_values(start: Start, context: Context) -> Seen:
    analyser = flow.analyse(
        context.project, [start.module], context.catalog, start.wrappers, trigger_names=start.trigger_names
    )
    return analyser.events, analyser.sites


def _judge_kernels(start: Start, context: Context) -> Seen:
    from vmapguard_lint.checks.pointwise_tag import judge_tags

    return judge_tags(start.module, context.project, context.catalog), ()


def _find_aliases(start: Start, context: Context) -> Seen:
    from vmapguard_lint.checks.aliasing import aliased_mutations

    return aliased_mutations(start.module, context.project, context.catalog), ()


def _naming_an_old_vmap(search: Search) -> Starts:
    return {m: None for m in search.project.mentioning("functorch", "_vmap_internals") if m.mentions("vmap")}


def _find_old_vmaps(start: Start, context: Context) -> Seen:
    from vmapguard_lint.checks.old_spellings import old_vmaps

    return old_vmaps(start.module), ()


ANALYSERS = (
    Analyser("flow", _reaching_a_transform, _follow_batched_values),
    Analyser("kernels", lambda search: dict.fromkeys(words.declaring(search.project)), _judge_kernels),
    Analyser("aliases", lambda search: dict.fromkeys(words.compiling(search.project)), _find_aliases),
    Analyser("imports", _naming_an_old_vmap, _find_old_vmaps),
)
