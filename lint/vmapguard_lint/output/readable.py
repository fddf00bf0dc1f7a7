"""The formats for people, `full` and `concise`, and the diff."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from pytest_vmapguard.formats.wording import printable
from vmapguard_lint.driver.lint_findings import LintFinding
from vmapguard_lint.driver.rewrites import Rewrite
from vmapguard_lint.driver.running import LintResults
from vmapguard_lint.output.places import place, relative, width
from vmapguard_lint.project.source import Source
from vmapguard_lint.project.spans import Span
from vmapguard_lint.rule import Rule

_MAX_ROWS = 4
_MAX_CHARACTERS = 160
_HELP_WIDTH = 100


def concise(results: LintResults, _: Mapping[str, Rule]) -> Iterator[str]:
    return (one_line(finding, results) for finding in results.findings)


def one_line(finding: LintFinding, results: LintResults) -> str:
    return printable(f"{place(finding.span, results)}: {finding.code} {finding.message}")


def full(results: LintResults, _: Mapping[str, Rule]) -> Iterator[str]:
    for finding in results.findings:
        yield from map(printable, _block(finding, results))
        yield ""


def _block(finding: LintFinding, results: LintResults) -> Iterator[str]:
    source = results.source(finding.span.path)
    margin = " " * len(str(source.cell_and_row(finding.span.end_row)[1]))
    yield f"{finding.code} {finding.message}"
    yield f"{margin}--> {place(finding.span, results)}"
    if source.text:
        yield f"{margin} |"
        yield from _snippet(finding.span, source, margin)
        yield f"{margin} |"
    for note in finding.notes:
        yield f"{margin} = {place(note.span, results)}: {note.text}"
    label = "help: "
    for paragraph in finding.help.splitlines():
        yield from textwrap.wrap(
            paragraph,
            _HELP_WIDTH,
            initial_indent=label,
            subsequent_indent=" " * len(label),
            break_long_words=False,
            break_on_hyphens=False,
        )
        label = " " * len(label)
    if finding.fix:
        yield f"fix:  {finding.fix.title} (--fix{'' if finding.fix.is_safe else ' --unsafe-fixes'})"


def _snippet(span: Span, source: Source, margin: str) -> Iterator[str]:
    for row, line in enumerate(source.lines[span.row - 1 : span.end_row][:_MAX_ROWS], span.row):
        start = span.column - 1 if row == span.row else len(line) - len(line.lstrip())
        end = span.end_column - 1 if row == span.end_row else len(line)
        left = max(0, start - _MAX_CHARACTERS // 2) if len(line) > _MAX_CHARACTERS else 0
        right = left + _MAX_CHARACTERS
        before = ("..." if left else "") + _shown(line[left:start])
        marked = _shown(line[start : min(end, right)])
        after = _shown(line[end:right]) + ("..." if len(line) > right else "")
        yield f"{source.cell_and_row(row)[1]:>{len(margin)}} | {before}{marked}{after}".rstrip()
        yield f"{margin} | {' ' * width(before)}{'^' * max(width(marked), 1)}"


def _shown(code: str) -> str:
    return printable(code.replace("\t", "    "))


def diff(rewrites: Iterable[Rewrite]) -> bytes:
    """A patch of the files as they are saved, each in its own encoding and with its own line ends."""
    from difflib import diff_bytes, unified_diff

    lines: list[bytes] = []
    for rewrite in sorted(rewrites, key=lambda rewrite: rewrite.path):
        name = printable(relative(rewrite.path).as_posix()).encode("utf-8", "backslashreplace")
        lines += diff_bytes(unified_diff, _lines(rewrite.before), _lines(rewrite.after), name, name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _lines(source: Source) -> list[bytes]:
    return re.findall(rb".*\n|.+", source.encoded())
