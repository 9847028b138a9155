"""The description of a machine that results and recordings carry."""

import os
import platform
from contextlib import suppress
from importlib import metadata

import torch

from ..version import VERSION
from . import hardware

_VARIABLES = ("TRITON_INTERPRET", "TRITON_DEFAULT_FP_FUSION", "ATEN_CPU_CAPABILITY", "SAMEBITS_WORKAROUNDS")
_PRIVATE = ("TOKEN", "KEY", "SECRET", "PASSWORD", "DIR", "PATH", "REPOSITORY", "BASE", "NVCC")


def describe_environment(prefixes: tuple[str, ...]) -> dict[str, str]:
    """The versions, the hardware and the variables that can change bits, which include those with these prefixes."""
    found = {"samebits": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    with suppress(metadata.PackageNotFoundError):
        found["triton"] = metadata.version("triton")
    found["cuda"] = torch.version.cuda or "none"
    found["hardware"] = hardware.describe()
    for name in sorted(os.environ):
        if name.startswith((*_VARIABLES, *prefixes)) and not name.endswith(_PRIVATE):
            found[name] = os.environ[name]
    return found
