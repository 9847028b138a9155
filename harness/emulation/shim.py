"""Builds the library that stands between compiled host code and the CUDA runtime, and connects it to Python."""

import ctypes
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path

from ...backends.errors import UsageError
from . import cache
from .toolkit import find_compiler

_HERE = Path(__file__).parent
_SOURCES = (_HERE / "shim.cpp", _HERE / "libraries" / "transformer_engine" / "substitution.cpp")
_FILE = "libsamebits_shim.so"
_CALLBACKS: list[object] = []
"""Kept for as long as the process lives, since the shim holds pointers to them that Python does not know of."""


def build() -> Path:
    def compile_into(folder: Path) -> None:
        options = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{_HERE}", f"-Wl,--version-script={_HERE / 'shim.map'}"]
        command = [find_compiler(), *options, *_SOURCES, "-ldl", "-o", folder / _FILE]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            problem = finished.stderr.strip().partition("\n")[0]
            raise UsageError(f"{command[0]} cannot build emulation's shim ({problem}): set CXX to a C++17 compiler")

    key = cache.key(platform.machine(), files=[*_SOURCES, _HERE / "forward.h", _HERE / "shim.map"])
    return cache.made_once(cache.prepared() / f"shim-{key}", compile_into) / _FILE


class Shim:
    def __init__(self, path: str) -> None:
        """Must come before the CUDA runtime is loaded, since the first definition of a function is the one used."""
        self._library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)

    def connect(self, pointer: str, signature: type, function: Callable[..., object]) -> None:
        callback = signature(function)
        _CALLBACKS.append(callback)
        ctypes.c_void_p.in_dll(self._library, pointer).value = ctypes.cast(callback, ctypes.c_void_p).value
