"""The analyses that produce events. Each starts from one module, and says which modules are worth it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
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
class Start:
    module: Module
    leads: frozenset[str] | None
    """The names in it that may lead to a transform, or None if any may."""
    wrappers: tuple[str, ...]


@dataclass(frozen=True)
class Analysis:
    """`starts` must work without libcst, which a run that the cache answers does not load."""

    name: str
    starts: Callable[[Project, tuple[str, ...]], Starts]
    run: Callable[[Start, Context], Seen]


def _reaching_a_transform(project: Project, wrappers: tuple[str, ...]) -> Starts:
    return prefilter.reaching(project, [*flow.TRIGGER_WORDS, *(name.rpartition(".")[2] for name in wrappers)])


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


def _naming_an_old_vmap(project: Project, _: tuple[str, ...]) -> Starts:
    return {m: None for m in project.mentioning("functorch", "_vmap_internals") if m.mentions("vmap")}


def _find_old_vmaps(start: Start, context: Context) -> Seen:
    from vmapguard_lint.deprecations import old_vmaps

    return old_vmaps(start.module), ()


ANALYSES = (
    Analysis("flow", _reaching_a_transform, _follow_batched_values),
    Analysis("kernels", lambda project, _: dict.fromkeys(words.declaring(project)), _judge_kernels),
    Analysis("aliases", lambda project, _: dict.fromkeys(words.compiling(project)), _find_aliases),
    Analysis("imports", _naming_an_old_vmap, _find_old_vmaps),
)
