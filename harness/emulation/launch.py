"""What the parent does to start an emulating worker. It changes nothing in its own process."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ...backends.errors import UsageError
from ...backends.machine import hardware
from ...backends.machine.cache import cache_folder
from ..subjects.worker import Worker
from . import cache, shim
from .toolkit import CUDA_MAJOR, build_environment, find_toolkit, write_stand_in
from .worker import Launch, start

if TYPE_CHECKING:
    from ..trials.session import Session

# Each library's own cache of compiled kernels. None may be shared with real builds.
_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TVM_FFI_CACHE_DIR",
    "CUPY_CACHE_DIR",
)


def check_torch() -> None:
    if not (torch.version.cuda or "").startswith(f"{CUDA_MAJOR}."):
        raise UsageError(
            f"emulation needs a torch that was built for CUDA {CUDA_MAJOR}, and this is {torch.__version__}: "
            "install the published wheel, with pip install --force-reinstall torch"
        )


def check_machine() -> None:
    if hardware.capability() != hardware.HOPPER:
        have = hardware.describe() if hardware.has_gpu() else "none"
        raise UsageError(f"--emulate blackwell needs a Hopper GPU (sm_90), and this machine has {have}")
    check_torch()


def emulating_worker(device: str | None, timeout: float, environment: Mapping[str, str]) -> "Worker[Session]":
    launch = plan_launch()
    return Worker(partial(start, device, launch), timeout=timeout, environment={**launch.environment, **environment})


def plan_launch() -> Launch:
    environment = {"SAMEBITS_CACHE": str(cache_folder())}
    ptxas = None
    without_ptxas = ""
    try:
        toolkit = find_toolkit()
    except UsageError as missing:
        without_ptxas = str(missing)
    else:
        environment |= build_environment(toolkit)
        ptxas = toolkit.program("ptxas")

    triton = _triton_ptxas()
    key = cache.key(cache.rewriter_key(), environment.get("CUDA_HOME"), triton, sys.executable, __file__)

    def fill(folder: Path) -> None:
        if triton:
            write_stand_in(folder / "ptxas", "triton_ptxas", triton)

    private = cache.made_once(cache.root() / f"local-{key}", fill)
    environment |= {name: str(private / name.lower()) for name in _CACHES}
    if triton:
        environment["TRITON_PTXAS_PATH"] = str(private / "ptxas")
    return Launch(environment, str(shim.build()), ptxas, without_ptxas, private)


def _triton_ptxas() -> Path | None:
    if chosen := os.environ.get("TRITON_PTXAS_PATH"):
        return Path(chosen).absolute()
    package = find_spec("triton")
    if package is None or package.origin is None:
        return None
    return Path(package.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"
