"""What it takes to emulate a library: a build in the cache, and a way to make the installed library use it."""

import platform
from abc import ABC, abstractmethod
from functools import cached_property
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ....backends.errors import UsageError
from ....backends.spec import Recipe
from .. import cache
from ..journal import Journal
from ..shim import Shim
from ..workshop import Workshop


class EmulatedLibrary(ABC):
    name: str
    """That of its Python package."""
    distribution: str
    versions: str
    """Those whose sources are laid out as `build` expects."""
    backends: tuple[str, ...]
    """The adapters that need the build."""

    @abstractmethod
    def content_key(self) -> str:
        """Of everything that goes into the build, besides the rewriter."""

    @abstractmethod
    def build(self, workshop: Workshop, folder: Path) -> None: ...

    @abstractmethod
    def install(self, shim: Shim, journal: Journal) -> None:
        """In a worker, before the library is imported, whether or not it is prepared. Must not import it."""

    def declines(self, recipe: Recipe) -> str | None:
        return None

    @property
    def is_installed(self) -> bool:
        return find_spec(self.name) is not None and any(metadata.distributions(name=self.distribution))

    @property
    def version(self) -> str:
        return metadata.version(self.distribution)

    @property
    def package(self) -> Path:
        found = find_spec(self.name)
        assert found and found.origin
        return Path(found.origin).parent

    @cached_property
    def folder(self) -> Path:
        """Where its build is, or will be. Raises UsageError if this installation cannot have one."""
        if not self.is_installed:
            raise UsageError(f"{self.distribution} is not installed: samebits backends says how to install it")
        if not SpecifierSet(self.versions, prereleases=True).contains(self.version):
            remedy = f"install '{self.distribution}{self.versions}'"
            raise UsageError(f"{self.distribution} {self.version} cannot be emulated: {remedy}")
        key = cache.key(cache.rewriter_key(), self.content_key(), platform.machine())
        return cache.prepared() / f"{self.name}-{self.version}-{key}"

    def unprepared(self) -> str | None:
        """Why there is no build to use, if there is none."""
        try:
            if self.folder.is_dir():
                return None
        except UsageError as error:
            return str(error)
        remedy = f"run samebits prepare {self.name} --download"
        return f"{cache.prepared()} has no build that fits this installation: {remedy}"
