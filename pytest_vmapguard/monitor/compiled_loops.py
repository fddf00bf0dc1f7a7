"""Fallbacks in compiled code. Tracing unrolls the loop, so no probe sees the graph's later runs."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_vmapguard.dispatch.patching import hidden_from_compile
from pytest_vmapguard.monitor import scopes
from pytest_vmapguard.monitor.tally import DescribeArguments, Tally
from pytest_vmapguard.records import Fallback

_ATTRIBUTE = "vmapguard_loops"


def report_at_each_run(fallback: Fallback, arguments: DescribeArguments) -> None:
    """If Dynamo is making a graph, have that graph tell the guards of the fallback whenever it runs."""
    tracer = getattr(
        getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None
    )
    if tracer is None:
        return
    graph = tracer.output
    if not hasattr(graph, _ATTRIBUTE):
        setattr(graph, _ATTRIBUTE, loops := Tally())
        install = graph.install_global_unsafe

        def installing(name: str, value: Any) -> None:
            install(name, _reporting(value, loops) if name.startswith("__compiled_fn") else value)

        graph.install_global_unsafe = installing
    getattr(graph, _ATTRIBUTE).add(fallback, arguments)


def _reporting(compiled: Callable[..., Any], loops: Tally) -> Callable[..., Any]:
    # The calls and the time stay those of the tracing.
    records = [replace(each, calls=0, seconds=0.0) for each in loops.records()]

    @hidden_from_compile
    def run(*args: Any) -> Any:
        for record in records:
            scopes.deliver(record, dict(record.arguments).copy)
        return compiled(*args)

    return run
