"""The catalog of one torch version."""

from functools import cache

from pytest_vmapguard.catalog import table
from pytest_vmapguard.catalog.loops import loops_of
from pytest_vmapguard.catalog.ops import Op
from pytest_vmapguard.catalog.spellings import Spelling
from pytest_vmapguard.catalog.versions import nearest


class Catalog:
    def __init__(self, version: str) -> None:
        self.version = version
        self._spellings: dict[str, Spelling | None] = {}

    def op(self, name: str) -> Op | None:
        """The overload of this name, such as `aten::histc` or `aten::lerp_.Scalar`."""
        name = name.removesuffix(".default")
        row = table.read(table.OPS).get(name, self.version)
        return None if row is None else Op.decode(name, row, loops_of(self.version).get(name))

    def overloads(self, name: str) -> list[Op]:
        """Every overload of an op such as `aten::lerp_`."""
        rows = table.read(table.OPS).rows(self.version, prefix=name)
        return [op for key in rows if key.partition(".")[0] == name and (op := self.op(key))]

    def spelling(self, name: str) -> Spelling | None:
        """The spelling of this name, such as `torch.histc`, `torch.Tensor.clamp_` or `torch.nn.GRU`."""
        if name not in self._spellings:
            rows = {} if " " in name else table.read(table.SPELLINGS).rows(self.version, prefix=name)
            self._spellings[name] = Spelling.decode(name, rows.get)
        return self._spellings[name]

    def op_names(self) -> list[str]:
        return list(table.read(table.OPS).rows(self.version))

    def spelling_names(self) -> list[str]:
        return [key for key in table.read(table.SPELLINGS).rows(self.version) if " " not in key]


@cache
def load(version: str) -> Catalog:
    """The catalog for a version of torch, or for the nearest one that has data."""
    return Catalog(nearest(version))


@cache
def op_names() -> frozenset[str]:
    """The name of every aten overload in any catalogued version of torch."""
    return table.read(table.OPS).all_keys()
