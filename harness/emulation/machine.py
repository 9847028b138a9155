"""Whether this machine can emulate."""

import torch

from ...backends.errors import UsageError
from ...backends.machine import hardware
from .toolkit import CUDA_MAJOR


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
