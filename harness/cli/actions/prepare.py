"""`samebits prepare`: builds libraries for emulation. It needs no GPU."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ....backends.errors import UsageError, choose
from ....reports import terminal
from ...emulation import cache, shim
from ...emulation.launch import check_torch
from ...emulation.libraries import LIBRARIES, EmulatedLibrary
from ...emulation.workshop import Progress, Workshop


def prepare_libraries(typed: Sequence[str], may_download: bool, sources: Sequence[Path]) -> int:
    console = terminal.open_console()
    libraries = _chosen(typed)
    check_torch()
    shim.build()
    for library in libraries:
        with terminal.progress_bar(log_steps=library.name) as advance:
            folder = _prepare(library, may_download, sources, advance)
        terminal.say(console, f"{library.name} {library.version} is prepared in {folder}")
    if not libraries:
        text = "No library that needs a build is installed. Your own kernels can be emulated as they are"
        terminal.say(console, text)
    return 0


def _chosen(typed: Sequence[str]) -> list[EmulatedLibrary]:
    """By a library's name or a backend's. With none, all that are installed."""
    if not typed:
        return [library for library in LIBRARIES if library.is_installed]
    by_name = {name: library for library in LIBRARIES for name in (library.name, *library.backends)}
    return list(dict.fromkeys(by_name[choose(name, by_name, "library")] for name in typed))


def _prepare(library: EmulatedLibrary, may_download: bool, sources: Sequence[Path], progress: Progress) -> Path:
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
