"""Transformer Engine. Its wheel holds no PTX, so its host code is kept and its kernels are swapped as they launch."""

from importlib import metadata
from pathlib import Path

from .....backends.errors import UsageError
from .....backends.spec import Recipe
from ... import cache
from ...journal import Journal
from ...shim import Shim
from ...workshop import Workshop
from ..base import EmulatedLibrary
from . import rebuild
from .substitution import Substitution

_CORE = "transformer-engine-cu13"


class EmulatedTransformerEngine(EmulatedLibrary):
    name = "transformer_engine"
    distribution = "transformer-engine"
    versions = "==2.21.0"
    backends = ("transformer_engine",)

    def content_key(self) -> str:
        core = _core_library()
        return cache.key(core.hash and core.hash.value, files=rebuild.OWN_FILES)

    def build(self, workshop: Workshop, folder: Path) -> None:
        rebuild.build(workshop, self.version, Path(str(_core_library().locate())), folder)

    def install(self, shim: Shim, journal: Journal) -> None:
        Substitution(lambda: None if self.unprepared() else self.folder, journal).install(shim)

    def declines(self, recipe: Recipe) -> str | None:
        if recipe.family not in ("nvfp4", "mxfp8"):
            return "is emulated for NVFP4 and MXFP8 only; its other kernels run on Hopper without --emulate"
        return None


def _core_library() -> metadata.PackagePath:
    """With the checksum that its wheel lists, which saves reading 400 MB."""
    for distribution in metadata.distributions(name=_CORE):
        for file in distribution.files or ():
            if file.name == "libtransformer_engine.so":
                return file
    raise UsageError(f"only the published build of Transformer Engine can be emulated: pip install {_CORE}")
