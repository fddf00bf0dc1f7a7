"""SARIF 2.1.0, for code scanning."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from vmapguard_lint.driver.lint_findings import LintFinding
from vmapguard_lint.driver.running import LintResults
from vmapguard_lint.project.discovery import relative
from vmapguard_lint.project.spans import Span
from vmapguard_lint.rule import Rule


def log(results: LintResults, rules: Mapping[str, Rule]) -> Iterator[str]:
    from importlib.metadata import version

    driver = {
        "name": "vmapguard",
        "version": version("pytest-vmapguard"),
        "rules": list(map(_rule, rules.values())),
    }
    run = {
        "tool": {"driver": driver},
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, results) for finding in results.findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    yield json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.code,
        "name": rule.name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": " ".join(rule.why.partition("\n\n")[0].split())},
        "help": {"text": rule.why, "markdown": rule.why},
    }


def _result(finding: LintFinding, results: LintResults) -> dict[str, Any]:
    result = {
        "ruleId": finding.code,
        "level": "error",
        "message": _message(f"{finding.message}\n{finding.help}"),
        "locations": [_location(finding.span, results)],
    }
    if finding.chain:
        steps = [*((note.span, note.text) for note in finding.chain), (finding.span, finding.message)]
        flow = [{"location": {**_location(span, results), "message": _message(text)}} for span, text in steps]
        result["codeFlows"] = [{"threadFlows": [{"locations": flow}]}]
    return result


def _message(text: str) -> dict[str, str]:
    # In SARIF's text, `[a](b)` is a link, as `table[0](x)` would be.
    return {"text": text.replace("[", "\\[").replace("]", "\\]") if "](" in text else text}


def _location(span: Span, results: LintResults) -> dict[str, Any]:
    path = relative(span.path)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    physical: dict[str, Any] = {"artifactLocation": {"uri": uri}}
    if results.source(span.path).cell_and_row(span.row)[0]:
        # A region would count the lines of the notebook's JSON.
        return {
            "physicalLocation": {**physical, "region": {"startLine": 1}},
            "message": _message(results.place(span)),
        }
    physical["region"] = {
        "startLine": span.row,
        "startColumn": span.column,
        "endLine": span.end_row,
        "endColumn": span.end_column,
    }
    return {"physicalLocation": physical}
