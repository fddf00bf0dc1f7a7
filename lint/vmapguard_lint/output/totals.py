"""What follows the findings: coverage, the baseline's state and the counts."""

from collections.abc import Iterator

from pytest_vmapguard.formats.wording import count, printable
from vmapguard_lint.driver.running import LintResults
from vmapguard_lint.output.places import place, relative


def coverage(results: LintResults) -> Iterator[str]:
    for site in results.sites:
        state = "analysed" if site.analysed else "not analysed"
        reason = f": {site.reason}" if site.reason else ""
        yield printable(f"{place(site.span, results)}: {site.entry} {state}{reason}")
    analysed, total = sum(site.analysed for site in results.sites), len(results.sites)
    yield f"Analysed {analysed} of {count(total, 'site')}" + (f" ({analysed / total:.0%})." if total else ".")


def of_baseline(results: LintResults) -> Iterator[str]:
    for path, added, dropped in results.updates:
        yield printable(f"Updated {relative(path)}: {added} added, {dropped} dropped.")
    if results.gone:
        yield f"{count(len(results.gone), 'finding')} of the baseline gone; --update-baseline drops:"
    for file, function, code, source in results.gone:
        yield printable(f"  {file}: {code} in {function}: {source}")


def of_findings(results: LintResults) -> Iterator[str]:
    fixed = sum(rewrite.count for rewrite in results.rewrites)
    if fixed:
        yield f"Fixed {count(fixed, 'problem')}."
    known = f" ({results.known} more in the baseline)" if results.known else ""
    if results.findings:
        yield f"Found {count(len(results.findings), 'problem')}{known}."
    else:
        yield f"All checks passed{known.replace(' more', '')}."
    if results.fixable and not fixed:
        yield f"{results.fixable} fixable with --fix."
    yield from _unsafe_fixes(results)


def of_diff(results: LintResults) -> Iterator[str]:
    yield f"Would fix {count(sum(rewrite.count for rewrite in results.rewrites), 'problem')}."
    yield from _unsafe_fixes(results)


def _unsafe_fixes(results: LintResults) -> Iterator[str]:
    if results.unsafely_fixable:
        yield f"{results.unsafely_fixable} fixable with --fix --unsafe-fixes."
