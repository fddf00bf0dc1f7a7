"""What an audit returns: findings, and apart from them the checks that reached no verdict."""

from collections.abc import Iterable
from dataclasses import dataclass
from textwrap import indent
from typing import Literal

from pytest_vmapguard.errors import InputError, did_you_mean

CHECKS = (
    "batching-rule",
    "vmap-values",
    "missing-tag",
    "wrong-tag",
    "layout",
    "gradient",
    "mutation",
    "device",
)


@dataclass(frozen=True)
class Finding:
    """A fault that an audit has shown by running the code."""

    check: str
    message: str
    remedy: str
    severity: Literal["error", "advice"] = "error"

    def __str__(self) -> str:
        details = f"{self.message}\nremedy: {self.remedy}"
        return f"{self.severity} [{self.check}] {indent(details, '  ').lstrip()}"


@dataclass(frozen=True)
class Undecided:
    """A check, or a part of one, that could not run or could not decide."""

    check: str
    reason: str

    def __str__(self) -> str:
        return f"undecided [{self.check}] {self.reason}"


Verdict = Finding | Undecided


class Report(list[Finding]):
    """The list of findings, with `.undecided` and `.passed` for the other checks."""

    def __init__(self, subject: str, checks: Iterable[str], verdicts: Iterable[Verdict]) -> None:
        distinct = list(dict.fromkeys(verdicts))
        super().__init__(verdict for verdict in distinct if isinstance(verdict, Finding))
        self.subject = subject
        self.undecided = tuple(verdict for verdict in distinct if isinstance(verdict, Undecided))
        not_passed = {verdict.check for verdict in distinct}
        self.passed = tuple(check for check in checks if check not in not_passed)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self if finding.severity == "error"]

    def __str__(self) -> str:
        lines = [str(verdict) for verdict in (*self, *self.undecided)]
        if self.passed:
            lines.append(f"passed: {', '.join(self.passed)}")
        return f"{self.subject}:\n" + indent("\n".join(lines), "  ")


class AuditError(AssertionError):
    """An audit found an error. `.report` holds all that it found."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[type["AuditError"], tuple[Report]]:
        return type(self), (self.report,)


def refuse_unknown_checks(names: Iterable[str]) -> None:
    for name in names:
        if name not in CHECKS:
            hint = did_you_mean(str(name), CHECKS) or f" The checks are: {', '.join(CHECKS)}."
            raise InputError(f"there is no check named {name!r}.{hint}")


def brief(error: BaseException) -> str:
    """The type of an exception and the start of its message, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 240 else text[:237] + '...'}"
