"""The modules of a project, and how they import one another."""

import re
from collections.abc import Iterable
from pathlib import Path

from vmapguard_lint.project.module import Module


class Project:
    def __init__(self, root: Path, files: Iterable[Path] | None = None) -> None:
        """`files` are absolute; the default is every source file under `root`."""
        self.root = root
        self._files = sorted(root.rglob("*.py") if files is None else files)
        self._modules: dict[Path, Module] = {}

    @property
    def modules(self) -> list[Module]:
        return [self.module(path) for path in self._files]

    def module(self, path: Path) -> Module:
        if path not in self._modules:
            is_package = path.name == "__init__.py" or path.is_dir()
            parts = [] if path.name == "__init__.py" else [path.stem]
            for folder in path.parents:
                if not (folder / "__init__.py").exists():
                    break
                parts.insert(0, folder.name)
            self._modules[path] = Module(path, ".".join(parts), is_package)
        return self._modules[path]

    def load(self, name: str, importer: Module, level: int = 0) -> Module | None:
        """The project's module that `importer` means by `level` dots and then `name`, which may be empty."""
        if level:
            bases = list(importer.path.parents)[level - 1 : level]
        else:
            bases = [folder for folder in importer.path.parents if not (folder / "__init__.py").exists()][:1]
            bases += [self.root, self.root / "src"]
        return next(filter(None, (self._at(base.joinpath(*name.split("."))) for base in bases)), None)

    def submodule(self, package: Module, name: str) -> Module | None:
        """The module `package.name`, if there is such a file or folder."""
        folder = package.path if package.path.is_dir() else package.path.parent
        return self._at(folder / name) if package.is_package else None

    def mentioning(self, *words: str) -> list[Module]:
        """The modules whose code has one of these whole words. Comments and prose do not count."""
        pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, words))})\b")
        return [module for module in self.modules if pattern.search(module.source.text)]

    def _at(self, stem: Path) -> Module | None:
        paths = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"), stem)
        return next((self.module(path) for path in paths if path.exists()), None)
