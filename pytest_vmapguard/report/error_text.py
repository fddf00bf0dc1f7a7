"""The text for an error under vmap: where it was raised, why, and what to write instead."""

from collections.abc import Iterator

from pytest_vmapguard.catalog.recognizing import Recognized
from pytest_vmapguard.report import text

TITLE = "vmapguard: why vmap raised"


def explanation(found: Recognized) -> str:
    return "\n".join(_lines(found))


def _lines(found: Recognized) -> Iterator[str]:
    from pytest_vmapguard.monitor import callsite

    cause = found.cause
    why = f"{cause.why} ({cause.code})" if cause else "not known. It is none of vmap's usual errors."
    yield text.wrapped("cause", why, "")
    site = callsite.site_of(found.error)
    yield from text.site_lines(site.user, site.inside, site.vmap_call)
    if shapes := callsite.sample_shapes(found.error):
        yield f"  shapes of one sample: {', '.join(map(str, shapes))}"
    yield text.wrapped("remedy", found.remedy, "")
    if found.op:
        yield from text.definition_lines(found.op)
