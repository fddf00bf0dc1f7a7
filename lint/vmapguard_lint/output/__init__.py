"""The output formats. Each turns the results into lines."""

from collections.abc import Callable, Iterable, Mapping

from vmapguard_lint.driver.running import LintResults
from vmapguard_lint.output import readable, sarif, structured
from vmapguard_lint.rule import Rule

FORMATS: dict[str, Callable[[LintResults, Mapping[str, Rule]], Iterable[str]]] = {
    "full": readable.full,
    "concise": readable.concise,
    "json": structured.as_json,
    "github": structured.annotations,
    "sarif": sarif.log,
}
FOR_PEOPLE = ("full", "concise")
