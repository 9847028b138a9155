"""The start of an emulating worker. The shim has to be loaded before torch, so the imports here come late."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..subjects.worker import Watch
from . import NAME
from .journal import Journal
from .shim import Shim

if TYPE_CHECKING:
    from ..trials.session import Session


@dataclass(frozen=True)
class Launch:
    environment: dict[str, str]
    shim: str
    ptxas: Path | None
    without_ptxas: str
    """The remedy, where there is no toolkit. Prepared libraries and Triton need none."""
    private: Path
    """For this machine's emulated builds."""


def start(device: str | None, launch: Launch, watch: Watch) -> "Session":
    shim = Shim(launch.shim)
    journal = Journal()

    from ...backends.machine import hardware, nvrtc
    from ..trials.session import Session
    from . import gates
    from .caller import emulated
    from .libraries import LIBRARIES
    from .runtime_compiler import RuntimeCompiler

    RuntimeCompiler(launch.ptxas, launch.without_ptxas, journal).install(shim)
    for library in LIBRARIES:
        library.install(shim, journal)
    gates.install()
    nvrtc.keep_in(launch.private)
    environment = {"hardware": hardware.describe_emulated(), "emulate": NAME}
    return Session(watch, device, partial(emulated, journal=journal), environment)
