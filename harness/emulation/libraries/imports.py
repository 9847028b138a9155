"""Two ways to step into a library's import, so that its installed files stay as they are."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


class _Finder(MetaPathFinder):
    def __init__(self, module: str, find: Callable[[Sequence[str] | None], ModuleSpec | None]) -> None:
        self._module = module
        self._find = find

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return self._find(path) if fullname == self._module else None


def import_from(module: str, locate: Callable[[], Path]) -> None:
    """The module comes from another file. `locate` may raise ImportError."""
    sys.meta_path.insert(0, _Finder(module, lambda _: spec_from_file_location(module, locate())))


def after_import(module: str, change: Callable[[ModuleType], None]) -> None:
    def find(path: Sequence[str] | None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(module, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                change(module)

            spec.loader.exec_module = execute_and_change
        return spec

    sys.meta_path.insert(0, _Finder(module, find))
