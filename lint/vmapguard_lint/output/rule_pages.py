"""The manual's generated Markdown: the rules' pages, which `vmapguard rule` prints, and the options."""

from collections.abc import Iterable
from textwrap import fill

from vmapguard_lint.rule import Rule
from vmapguard_lint.tables.lint_options import OPTIONS


def page(rule: Rule) -> str:
    parts = [f"# {rule.code}: {rule.name}\n", f"{rule.summary}.\n", "## Why\n", rule.why]
    for example in rule.examples:
        parts += ["## Example\n", _fenced(example.bad), "Use instead:\n", _fenced(example.good)]
    if rule.fixer:
        parts += ["## Fix\n", fill(f"{_fix_option(rule)} {rule.fixer.description}", 100) + "\n"]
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


def options_table() -> str:
    rows = ["| setting | option | default | meaning |\n| --- | --- | --- | --- |\n"]
    for option in OPTIONS.values():
        key = "" if option.where == "command" else f"`{option.name}`"
        flag = f"`--{option.name} {option.metavar}`" if option.metavar else f"`--{option.name}`"
        flag += f", `--no-{option.name}`" if option.kind == "switch" else ""
        default = f"`{str(option.default).lower()}`" if option.default else ""
        cells = [key, "" if option.where == "config" else flag, default, option.meaning]
        rows.append(f"| {' | '.join(cells)} |\n")
    return "".join(rows)


def _fix_option(rule: Rule) -> str:
    if rule.fixer is None:
        return ""
    return "`--fix`" if rule.fixer.is_safe else "`--fix --unsafe-fixes`"


def _fenced(code: str) -> str:
    return f"```python\n{code}```\n"
