"""Write docs/rules.md, docs/rules/ and the table of options in docs/linter.md from their declarations."""

import re
from pathlib import Path

from vmapguard_lint.driver.registry import load_registry
from vmapguard_lint.output.rule_pages import index, options_table, page

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    rules = load_registry().rules
    (DOCS / "rules").mkdir(parents=True, exist_ok=True)
    for stale in (DOCS / "rules").glob("*.md"):
        stale.unlink()
    for code, rule in rules.items():
        (DOCS / "rules" / f"{code}.md").write_bytes(page(rule).encode())
    (DOCS / "rules.md").write_bytes(index(rules.values()).encode())
    manual = (DOCS / "linter.md").read_text("utf-8")
    (DOCS / "linter.md").write_bytes(re.sub(r"\| setting \|.*\n(\|.*\n)+", options_table(), manual).encode())


if __name__ == "__main__":
    main()
