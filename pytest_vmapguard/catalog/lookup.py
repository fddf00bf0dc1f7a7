"""The catalog of one torch version."""

from functools import cache

from pytest_vmapguard.catalog import table
from pytest_vmapguard.catalog.ops import Op
from pytest_vmapguard.catalog.spellings import Spelling
from pytest_vmapguard.catalog.versions import nearest

OPS = "ops.tsv"


class Catalog:
    def __init__(self, version: str) -> None:
        self.version = version

    def op(self, name: str) -> Op | None:
        """The overload of this name, such as `aten::histc` or `aten::lerp_.Scalar`."""
        name = name.removesuffix(".default")
        row = table.read(OPS).get(name, self.version)
        return None if row is None else Op.decode(name, row)

    def spelling(self, name: str) -> Spelling | None:
        return None


@cache
def op_names() -> frozenset[str]:
    """The name of every aten overload in any catalogued version of torch."""
    return table.read(OPS).all_keys()


@cache
def load(version: str) -> Catalog:
    """The catalog for a version of torch, or for the nearest one that has data."""
    return Catalog(nearest(version))
