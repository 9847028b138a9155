"""`samebits prepare`."""

from collections.abc import Sequence
from pathlib import Path

from ....reports import terminal
from ...emulation import prepare


def prepare_libraries(typed: Sequence[str], may_download: bool, sources: Sequence[Path]) -> int:
    console = terminal.open_console()
    libraries = prepare.choose_libraries(typed)
    prepare.prepare_shim()
    for library in libraries:
        with terminal.progress_bar(log_steps=library.name) as advance:
            folder = prepare.prepare(library, may_download, sources, advance)
        terminal.say(console, f"{library.name} {library.version} is prepared in {folder}")
    if not libraries:
        text = "No library that needs a build is installed. Your own kernels can be emulated as they are"
        terminal.say(console, text)
    return 0
