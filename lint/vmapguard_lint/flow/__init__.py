"""The abstract interpreter: which values are batched, and under which transforms.

`python/` gives the language its meaning, `library/` the functions of torch and others, and `roots` says where
to start. Importing this package does not import libcst.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from vmapguard_lint.events import Analysis
from vmapguard_lint.flow import roots

if TYPE_CHECKING:
    from pytest_vmapguard.catalog import Catalog
    from vmapguard_lint.project import Module, Project

TRIGGER_WORDS = (
    "vmap",
    "_vmap",
    "chunk_vmap",
    "jacrev",
    "jacfwd",
    "hessian",
    "vectorize",
    "is_grads_batched",
    "create_block_mask",
    "create_nested_block_mask",
    "create_mask",
    "flex_attention",
)
"""No code batches anything without one of these, or without using code that has one."""


def analyse(
    project: Project,
    starts: Iterable[Module],
    catalog: Catalog,
    wrappers: Collection[str] = (),
    trigger_names: Collection[str] | None = None,
) -> Analysis:
    """Interpret the modules' own code, and the rest of the project as far as that calls it.

    `wrappers` are the dotted names of functions to be taken for vmap. `leads` are the names through which a
    start can reach a transform; without them, any name may.
    """
    from vmapguard_lint.flow.python.evaluator import Evaluator

    interpreter = Evaluator(project, catalog, wrappers)
    own = {*TRIGGER_WORDS, *(name.rpartition(".")[2] for name in wrappers)}
    for module in starts:
        roots.explore(interpreter, module, None if trigger_names is None else {*own, *trigger_names})
    return Analysis(tuple(interpreter.events.values()), tuple(interpreter.sites.values()))
