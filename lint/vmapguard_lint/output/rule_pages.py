"""A rule's page in Markdown: what `vmapguard rule CODE` prints, and what docs/rules/ holds."""

from collections.abc import Iterable
from textwrap import fill

from vmapguard_lint.fixes.proposals import FIXERS
from vmapguard_lint.rule import Rule


def page(rule: Rule) -> str:
    parts = [f"# {rule.code}: {rule.name}\n", f"{rule.summary}.\n", "## Why\n", rule.why]
    for example in rule.examples:
        parts += ["## Example\n", _fenced(example.bad), "Use instead:\n", _fenced(example.good)]
    if rule.code in FIXERS:
        parts += ["## Fix\n", fill(f"{_fix_option(rule)} {FIXERS[rule.code].description}", 100) + "\n"]
    return "\n".join(parts)


def index(rules: Iterable[Rule]) -> str:
    rows = (
        f"| [{rule.code}](rules/{rule.code}.md) | {rule.name} | {rule.summary} | {_fix_option(rule)} |\n"
        for rule in rules
    )
    return (
        "# Rules\n\n"
        "`vmapguard rule CODE` prints a rule's page, and [the linter's page](linter.md) says how to select\n"
        "and suppress rules. `scripts/generate_rule_pages.py` writes these pages from their declarations.\n\n"
        "| code | name | finds | fix |\n| --- | --- | --- | --- |\n" + "".join(rows)
    )


def _fix_option(rule: Rule) -> str:
    if rule.code not in FIXERS:
        return ""
    return "`--fix`" if FIXERS[rule.code].is_safe else "`--fix --unsafe-fixes`"


def _fenced(code: str) -> str:
    return f"```python\n{code}```\n"
