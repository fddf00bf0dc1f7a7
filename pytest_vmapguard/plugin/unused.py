"""Allowances that nothing needed, in a run that could have shown the need."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_vmapguard.allowances import Allowance
from pytest_vmapguard.plugin import devices
from pytest_vmapguard.plugin.extent import Extent
from pytest_vmapguard.report.text import printable


def find(
    tests_of: Mapping[Allowance, Sequence[str]],
    configured: Iterable[Allowance],
    used: set[Allowance],
    extent: Extent,
) -> list[Allowance]:
    def all_its_tests_ran(allowance: Allowance) -> bool:
        tests = tests_of[allowance]
        is_known_whole = not extent.picks_tests or list(tests) == [allowance.owner]
        return is_known_whole and all(map(extent.completed, tests))

    unused = [allowance for allowance in tests_of if allowance not in used and all_its_tests_ran(allowance)]
    unused += [allowance for allowance in configured if allowance not in used and extent.is_whole_suite]
    return [allowance for allowance in unused if not (allowance.device and devices.absence(allowance.device))]


def lines(unused: Iterable[Allowance], seen_ops: Iterable[str]) -> Iterator[str]:
    seen_ops = set(seen_ops)
    for allowance in unused:
        ops = "" if allowance.op == "*" else f'"{allowance.op}"'
        device = f'device="{allowance.device}"' if allowance.device else ""
        arguments = ", ".join(filter(None, (ops, device)))
        what = f"allow = [{arguments}]" if allowance.source == "config" else f"allow_fallback({arguments})"
        hint = allowance.spelling_hint(seen_ops)
        yield printable(
            f"  {allowance.owner or '[tool.vmapguard]'}: {what}"
            + (f" names no known op.{hint}" if hint else "")
        )
