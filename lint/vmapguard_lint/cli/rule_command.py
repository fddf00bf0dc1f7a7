"""`vmapguard rule`."""

import argparse
from collections.abc import Sequence

from pytest_vmapguard.common import terminal
from pytest_vmapguard.common.terminal import Grid, Styled
from pytest_vmapguard.errors import InputError, did_you_mean
from vmapguard_lint.driver.registry import load_registry
from vmapguard_lint.output.rule_pages import page


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="vmapguard rule", description="Explain a rule, or list them all.")
    parser.add_argument("rule", nargs="?", metavar="CODE", help="a code such as VG101, or a rule's name")
    parser.add_argument("--all", action="store_true", help="explain every rule")
    args = parser.parse_args(argv)
    rules = load_registry().rules
    if args.all:
        terminal.show("\n".join(map(page, rules.values())).splitlines())
    elif args.rule is None:
        terminal.show([Grid([(Styled(r.code, "bold"), r.name, r.summary) for r in rules.values()])])
    else:
        by_name = {rule.name: rule for rule in rules.values()}
        if not (found := rules.get(args.rule.upper()) or by_name.get(args.rule)):
            hint = did_you_mean(args.rule, [*rules, *by_name])
            raise InputError(f"there is no rule {args.rule!r}.{hint} `vmapguard rule` lists them.")
        terminal.show(page(found).splitlines())
    return 0
