"""The index of a project's custom ops."""

from dataclasses import dataclass

from vmapguard_lint.project import Project


@dataclass(frozen=True)
class CustomOp:
    name: str
    has_vmap_rule: bool
    is_composite: bool
    mutated: tuple[str, ...]
    returns: tuple[str, ...] | None


class OpIndex:
    def named(self, name: str) -> CustomOp | None:
        return None

    def defined_by(self, module: object, node: object) -> CustomOp | None:
        return None


def op_index(project: Project) -> OpIndex:
    return OpIndex()
