from collections.abc import Iterator

from vmapguard_lint.events import OldVmap
from vmapguard_lint.rule import Context, Example, Report, rule


@rule(
    "VG401",
    "old-vmap",
    on=OldVmap,
    summary="`functorch.vmap` or `torch._vmap_internals.vmap`",
    why="""
    Both are deprecated. `functorch.vmap` warns and then calls `torch.vmap`. `torch._vmap_internals.vmap` is
    the prototype: it has far fewer batching rules, and does not warn when it falls back to a loop.
    """,
    examples=[
        Example(
            bad="""
            import torch
            from functorch import vmap  # VG401

            vmap(torch.dot)(torch.ones(3, 2), torch.ones(3, 2))
            """,
            good="""
            import torch
            from torch import vmap

            vmap(torch.dot)(torch.ones(3, 2), torch.ones(3, 2))
            """,
        )
    ],
)
def old_vmap(event: OldVmap, context: Context) -> Iterator[Report]:
    yield Report(f"`{event.spelling}` is deprecated", "Use `torch.vmap`, which takes the same arguments.")
