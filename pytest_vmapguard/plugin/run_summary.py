"""The guard's lines in pytest's header and summary."""

import os
from collections.abc import Iterator

from pytest_vmapguard.common.wording import count, listed
from pytest_vmapguard.monitor import install
from pytest_vmapguard.plugin.known_fallbacks import KnownFallbacks
from pytest_vmapguard.plugin.options import PluginSettings
from pytest_vmapguard.plugin.results import RunResults
from pytest_vmapguard.report import summary

_PLACES_WITHOUT_V = 20


def header(settings: PluginSettings, baseline: KnownFallbacks) -> Iterator[str]:
    yield "vmapguard: " + listed(
        f"mode {settings.mode}",
        settings.legacy_mode and f"legacy vmap {settings.legacy_mode}",
        f"self-check passed on torch {install.torch_version()}",
        settings.repair and "repairs on",
        baseline.header(),
    )
    if blind := install.blind_spots():
        yield f"vmapguard: {blind}"


def run_summary(results: RunResults, *, verbose: bool, measure: bool) -> Iterator[str]:
    found = summary.rank(fallback for fallback in results.fallbacks if not fallback.allowed)
    allowed = summary.rank(fallback for fallback in results.fallbacks if fallback.allowed)
    if found:
        verdict = f"Fallbacks at {count(len(found), 'place')}, by the time spent in them:"
    elif not results.extent.started:
        verdict = "Nothing was checked."
    else:
        verdict = "All fallbacks are allowed." if allowed else "No fallback."
    guarded = count(len(results.extent.started), "guarded test")
    yield f"{len(results.in_vmap)} of {guarded} entered vmap. {verdict}"

    in_full = verbose or measure
    shown = found if in_full else found[:_PLACES_WITHOUT_V]
    yield from summary.lines(shown, measure=measure)
    if len(shown) < len(found):
        yield f"... and {len(found) - len(shown)} more, which -v lists."
    if allowed:
        spent = summary.duration(sum(hotspot.seconds for hotspot in allowed))
        ending = ":" if in_full else "; -v lists them."
        yield f"Allowed fallbacks at {count(len(allowed), 'place')} took {spent}{ending}"
        yield from summary.lines(allowed if in_full else [], measure=measure)
    # Again, since -q hides the header.
    if blind := install.blind_spots():
        yield f"Note: {blind}."


def wants_annotations(wanted: str) -> bool:
    return wanted == "always" or (wanted == "auto" and os.environ.get("GITHUB_ACTIONS") == "true")


def annotations(results: RunResults, wanted: str) -> Iterator[str]:
    if wants_annotations(wanted):
        for hotspot in summary.rank(fallback for fallback in results.fallbacks if not fallback.allowed):
            failed = results.has_failed_a_test(hotspot.costliest)
            yield summary.annotation(hotspot, "error" if failed else "warning")
