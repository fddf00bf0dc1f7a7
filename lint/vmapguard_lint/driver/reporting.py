"""From events to findings: asks the rules, and gives what they report a position and a fix."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from vmapguard_lint import events
from vmapguard_lint.driver.lint_findings import Coverage, LintFinding, Note
from vmapguard_lint.fixes.editing import Surroundings
from vmapguard_lint.fixes.proposals import propose
from vmapguard_lint.project.spans import Span
from vmapguard_lint.rule import Context, Rule


def findings_of(
    seen: Sequence[events.Event], rules: Iterable[Rule], context: Context
) -> Iterator[LintFinding]:
    for event, rule in product(seen, rules):
        for report in rule.check(event, context) if isinstance(event, rule.on) else ():
            yield LintFinding(
                span=_span(event.spot),
                code=rule.code,
                message=report.message,
                help=report.help,
                function=event.spot.module.positions.function(event.spot.node),
                chain=tuple(map(_note, event.chain)),
                origin=_note(event.origin) if event.origin else None,
                fix=propose(rule.code, event, Surroundings(context.catalog, seen)),
                definitions=tuple(map(_note, event.definitions)),
            )


def placed(site: events.Site) -> Coverage:
    return Coverage(_span(site.spot), site.entry, site.analysed, site.reason)


def _span(spot: events.Spot) -> Span:
    return spot.module.positions.span(spot.node)


def _note(step: events.Step) -> Note:
    return Note(_span(step.spot), step.text)
