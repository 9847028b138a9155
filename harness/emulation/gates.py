"""The hook for Python code that asks torch what GPU this is."""

import sys
from typing import Any

import torch

from ...backends.machine import hardware

# These generate or bring their own Hopper code, and must go on doing so.
_SEE_HOPPER = ("torch", "triton", "samebits", "bitsandbytes")


class _BlackwellProperties:
    major, minor = hardware.BLACKWELL

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _caller_sees_blackwell() -> bool:
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.partition(".")[0] not in _SEE_HOPPER


def install() -> None:
    real_capability = torch.cuda.get_device_capability
    real_properties = torch.cuda.get_device_properties

    def get_device_capability(device: Any = None) -> tuple[int, int]:
        return hardware.BLACKWELL if _caller_sees_blackwell() else real_capability(device)

    def get_device_properties(device: Any = None) -> Any:
        properties = real_properties(device)
        return _BlackwellProperties(properties) if _caller_sees_blackwell() else properties

    torch.cuda.get_device_capability = get_device_capability
    torch.cuda.get_device_properties = get_device_properties
    hardware.emulate(hardware.BLACKWELL)
