"""The calls that torch computes wrongly under vmap, without any error."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from enum import Enum
from functools import cache

from pytest_vmapguard.catalog import data_files
from pytest_vmapguard.catalog.calls import Call
from pytest_vmapguard.catalog.facts import Signature, facts_of
from pytest_vmapguard.catalog.outcomes import Outcome
from pytest_vmapguard.catalog.spellings import Case, Effect

_WRONG, _AS_A_CASE = " wrong ", f" {Outcome.FALLS_BACK.value} "


class Nesting(Enum):
    """The transforms around a call. A vmap around a Jacobian matters here, as it does not for a fallback."""

    VMAP = "vmap"
    VMAP_VMAP = "vmap(vmap)"  # The two map different arguments of the call.
    VMAP_GRAD = "vmap(grad)"
    JACREV = "jacrev"
    JACFWD = "jacfwd"
    HESSIAN = "hessian"
    VMAP_JACREV = "vmap(jacrev)"
    VMAP_JACFWD = "vmap(jacfwd)"
    VMAP_HESSIAN = "vmap(hessian)"


@dataclass(frozen=True)
class WrongResults:
    """Those of one spelling. The `op` of an effect is the one whose rule is at fault."""

    name: str
    cases: Mapping[Nesting, tuple[Case, ...]]
    signature: Signature
    constructor: Signature

    def predict(self, nesting: Nesting, call: Call, *, any_rank: bool = False) -> Effect | None:
        """The fault that the call is sure to have. With `any_rank`, an unknown rank counts as met."""
        facts = facts_of(call, self.signature, self.constructor)
        for case in self.cases.get(nesting, ()):
            ranks = {
                fact: values[0] for fact, values in (case.condition or {}).items() if fact.endswith(".rank")
            }
            if case.holds(ranks | facts if any_rank else facts):
                return case.effect
        return None

    def ops(self) -> list[str]:
        return sorted({case.effect.op for cases in self.cases.values() for case in cases if case.effect.op})

    def encode(self) -> dict[str, str]:
        signatures = [astuple(self.signature), astuple(self.constructor)]
        rows = {self.name: json.dumps(signatures, separators=(",", ":"), sort_keys=True)}
        for nesting, cases in self.cases.items():
            row = "; ".join(case.encode() for case in cases)
            rows[f"{self.name} {nesting.value}"] = row.replace(_AS_A_CASE, _WRONG)
        return rows


def compared_versions() -> tuple[str, ...]:
    """The versions of torch whose results were compared with the loop's."""
    return data_files.read(data_files.WRONG).versions


@cache
def wrong_results_of(version: str) -> dict[str, WrongResults]:
    """By spelling, for a catalogued version of torch."""
    rows = data_files.read(data_files.WRONG).rows(version) if version in compared_versions() else {}
    found = {}
    for name in (key for key in rows if " " not in key):
        cases = {
            nesting: tuple(map(Case.decode, row.replace(_WRONG, _AS_A_CASE).split("; ")))
            for nesting in Nesting
            if (row := rows.get(f"{name} {nesting.value}"))
        }
        found[name] = WrongResults(name, cases, *(Signature(*each) for each in json.loads(rows[name])))
    return found
