"""The start of an emulating worker. The shim has to be loaded before torch, so the imports here come late."""

from typing import TYPE_CHECKING

from .journal import Journal
from .shim import Shim

if TYPE_CHECKING:
    from ..subjects.subject import Watch
    from ..trials.session import Session
    from .launch import Launch


def start(watch: "Watch", device: str | None, launch: "Launch") -> "Session":
    shim = Shim(launch.shim)
    journal = Journal()

    from ...backends.machine import nvrtc
    from . import gates
    from .libraries import LIBRARIES
    from .runtime_compiler import RuntimeCompiler
    from .session import EmulatedSession

    RuntimeCompiler(launch.ptxas, launch.without_ptxas, journal).install(shim)
    for library in LIBRARIES:
        library.install(shim, journal)
    gates.install()
    nvrtc.keep_in(launch.private)
    return EmulatedSession(watch, device, journal)
