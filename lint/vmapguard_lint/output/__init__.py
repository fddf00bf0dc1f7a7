"""The output formats. Each turns the results into lines."""

from collections.abc import Callable, Iterable, Mapping

from vmapguard_lint.output import machine, sarif, text
from vmapguard_lint.rule import Rule
from vmapguard_lint.run import Results

FORMATS: dict[str, Callable[[Results, Mapping[str, Rule]], Iterable[str]]] = {
    "full": text.full,
    "concise": text.concise,
    "json": machine.as_json,
    "github": machine.annotations,
    "sarif": sarif.log,
}
FOR_PEOPLE = ("full", "concise")
