"""What GPU this machine has, and which one the backends are told that it has."""

import platform
from functools import cache

import torch

BLACKWELL = (10, 0)
HOPPER = (9, 0)
ADA = (8, 9)

AVX512_ALONE = "avx512 without gpu"
OTHER_CPU = "other cpu"
EMULATED_BLACKWELL = "sm_100a emulated on sm_90"
"""Stands where `tag` would, for what ran under `--emulate blackwell`."""

_emulated: tuple[int, int] | None = None


@cache
def has_gpu() -> bool:
    return torch.cuda.is_available()


@cache
def capability() -> tuple[int, int] | None:
    """None without an NVIDIA GPU. Under ROCm torch reports one too, but its numbers mean other hardware."""
    return torch.cuda.get_device_capability() if has_gpu() and not torch.version.hip else None


def emulate(pretended: tuple[int, int]) -> None:
    global _emulated
    _emulated = pretended


def target() -> tuple[int, int] | None:
    """The capability whose kernels the backends run."""
    return _emulated or capability()


def best_device() -> str:
    return "cuda" if has_gpu() else "cpu"


def processor() -> str:
    """Libraries have code of their own for AVX-512, which their builds for a GPU may leave out."""
    return AVX512_ALONE if torch.backends.cpu.get_cpu_capability() == "AVX512" and not has_gpu() else OTHER_CPU


def describe() -> str:
    """The GPU and its architecture, or the CPU's."""
    return f"{torch.cuda.get_device_name()} ({tag('cuda')})" if has_gpu() else describe_cpu()


def describe_emulated() -> str:
    return f"{torch.cuda.get_device_name() if has_gpu() else describe_cpu()} ({EMULATED_BLACKWELL})"


def describe_cpu() -> str:
    return f"CPU ({platform.machine()})"


def tag(device: str) -> str:
    """`cpu`, or an architecture such as `sm_90` or `gfx942`."""
    if device != "cuda" or not has_gpu():
        return "cpu"
    if found := capability():
        return f"sm_{found[0]}{found[1]}"
    return torch.cuda.get_device_properties().gcnArchName.partition(":")[0]


def missing_gpu(minimum: tuple[int, int] | None = None) -> str | None:
    """Why this machine does not meet a compute capability, if it does not. With none, any GPU will do."""
    found = target()
    is_enough = has_gpu() if minimum is None else found is not None and found >= minimum
    if is_enough:
        return None
    have = f"this machine has {describe() if has_gpu() else 'none'}"
    if minimum is None:
        return f"needs a CUDA GPU; {have}"
    least = f"of compute capability {minimum[0]}.{minimum[1]} or more"
    if minimum < BLACKWELL:
        return f"needs an NVIDIA GPU {least}; {have}"
    way_out = ", or --emulate blackwell" if found == HOPPER else ""
    return f"needs a Blackwell GPU {least}{way_out}; {have}"
