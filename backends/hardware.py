"""What GPU this machine has."""

import platform
from functools import cache

import torch

BLACKWELL = (10, 0)
HOPPER = (9, 0)
ADA = (8, 9)


@cache
def capability() -> tuple[int, int] | None:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def best_device() -> str:
    return "cuda" if capability() else "cpu"


def describe() -> str:
    """The GPU and its architecture, or the CPU's."""
    found = capability()
    return f"{torch.cuda.get_device_name()} (sm_{found[0]}{found[1]})" if found else describe_cpu()


def describe_cpu() -> str:
    return f"CPU ({platform.machine()})"


def tag(device: str) -> str:
    """`cpu`, or an architecture such as `sm_90`."""
    found = capability()
    return f"sm_{found[0]}{found[1]}" if found and device == "cuda" else "cpu"


def missing_gpu(minimum: tuple[int, int] = (0, 0)) -> str | None:
    """Why this machine does not meet a compute capability, if it does not."""
    found = capability()
    if found and found >= minimum:
        return None
    wanted = "a CUDA GPU"
    if minimum > (0, 0):
        wanted = f"a {'Blackwell ' * (minimum >= BLACKWELL)}GPU of compute capability {minimum[0]}.{minimum[1]} or more"
    return f"needs {wanted}; this machine has {describe() if found else 'none'}"
