"""`vmapguard lint`."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence

from pytest_vmapguard.errors import InputError
from pytest_vmapguard.formats.files import write_atomically, write_text
from vmapguard_lint.cli.lint_options import parse_arguments
from vmapguard_lint.driver.jobs import plan
from vmapguard_lint.driver.lint_findings import UNREADABLE
from vmapguard_lint.driver.registry import Registry, load_registry
from vmapguard_lint.driver.running import LintResults, run_job
from vmapguard_lint.output import FOR_PEOPLE, FORMATS, readable, totals
from vmapguard_lint.project.parsing import with_room_for_trees


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    registry = load_registry()
    results = with_room_for_trees(lambda: _lint(args, registry))
    if not results.file_count and not args.force_exclude:
        print("warning: no Python files or notebooks were found", file=sys.stderr)
    has_failed = _show_diff(args, results) if args.diff else _fix_and_report(args, results, registry)
    return int(has_failed and not args.exit_zero)


def _lint(args: Namespace, registry: Registry) -> LintResults:
    jobs = list(plan(args, registry.rules))
    if args.baseline and len(jobs) > 1:
        roots = " and ".join(str(job.settings.root) for job in jobs)
        raise InputError(f"--baseline names one file, but the paths lie in several projects: {roots}")
    results = LintResults()
    for job in jobs:
        run_job(job, registry, results, fix=args.fix or args.diff, update_baseline=args.update_baseline)
    return results


def _show_diff(args: Namespace, results: LintResults) -> bool:
    patch = readable.diff(results.rewrites)
    if args.output_file:
        write_atomically(args.output_file, patch)
    else:
        sys.stdout.buffer.write(patch)
        sys.stdout.flush()
    skipped = [finding for finding in results.findings if finding.code == UNREADABLE]
    notes = [*(readable.one_line(finding, results) for finding in skipped), *totals.of_diff(results)]
    sys.stderr.write(_joined(notes))
    return bool(results.rewrites or skipped)


def _fix_and_report(args: Namespace, results: LintResults, registry: Registry) -> bool:
    refusals = []
    for rewrite in results.rewrites:
        try:
            rewrite.save()
        except InputError as error:
            refusals.append(str(error))
    if refusals:
        raise InputError("\n".join(refusals))
    _write(args, _joined(FORMATS[args.output_format](results, registry.rules)))
    notes = [*(totals.coverage(results) if args.show_coverage else ()), *totals.of_baseline(results)]
    if args.output_format in FOR_PEOPLE:
        sys.stdout.write(_joined([*notes, *totals.of_findings(results)]))
    else:
        sys.stderr.write(_joined(notes))
    return bool(results.findings)


def _write(args: Namespace, output: str) -> None:
    if args.output_file:
        write_text(args.output_file, output)
    else:
        sys.stdout.write(output)


def _joined(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
