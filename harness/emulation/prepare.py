"""`samebits prepare`: builds libraries for emulation. It needs no GPU."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...backends.errors import UsageError, choose
from . import cache, shim
from .libraries import LIBRARIES, EmulatedLibrary
from .machine import check_torch
from .workshop import Progress, Workshop


def choose_libraries(typed: Sequence[str]) -> list[EmulatedLibrary]:
    """By a library's name or a backend's. With none, all that are installed."""
    if not typed:
        return [library for library in LIBRARIES if library.is_installed]
    by_name = {name: library for library in LIBRARIES for name in (library.name, *library.backends)}
    return list(dict.fromkeys(by_name[choose(name, by_name, "library")] for name in typed))


def prepare_shim() -> None:
    check_torch()
    shim.build()


def prepare(library: EmulatedLibrary, may_download: bool, sources: Sequence[Path], progress: Progress) -> Path:
    """Returns the build's folder."""
    for source in sources:
        if not source.exists():
            raise UsageError(f"{source}: no such file")

    def build(folder: Path) -> None:
        log = cache.root() / f"{library.name}.log"
        log.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(prefix="samebits-") as scratch:
            library.build(Workshop(Path(scratch), log, may_download, sources, progress), folder)

    return cache.made_once(library.folder, build)
