# pyright: reportMissingImports=false, reportAttributeAccessIssue=false
"""The hook for NVRTC. It keeps the PTX beside the cubin that it made, so the cubin can be swapped for ours."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from ...backends.errors import one_line
from .journal import Journal
from .ptx.lowering import BLACKWELL
from .ptx.syntax import target_of
from .ptx.tools import assemble
from .shim import Shim

_LOWER = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.c_void_p)


class RuntimeCompiler:
    def __init__(self, ptxas: Path | None, without_ptxas: str, journal: Journal) -> None:
        self._ptxas = ptxas
        self._without_ptxas = without_ptxas
        self._journal = journal
        self._cubin = cache(self._assemble)

    def install(self, shim: Shim) -> None:
        shim.connect("samebits_lower", _LOWER, self._for_compiled_code)
        self._patch_bindings()

    def _assemble(self, ptx: str) -> bytes | None:
        """None for a program that is not Blackwell's."""
        if target_of(ptx) not in BLACKWELL:
            return None
        if self._ptxas is None:
            raise NotImplementedError(f"compiles a kernel with NVRTC; {self._without_ptxas}")
        return assemble(self._ptxas, ptx)

    def _for_compiled_code(self, ptx: bytes, destination: int | None) -> int:
        try:
            cubin = self._cubin(ptx.decode()) or b""
        except Exception as error:  # It cannot pass through the C code that called us.
            self._journal.refuse(one_line(error))
            return -1
        if destination:
            ctypes.memmove(destination, cubin, len(cubin))
        return len(cubin)

    def _patch_bindings(self) -> None:
        """cuda.bindings looks NVRTC's functions up for itself, which can pass the shim by."""
        from cuda.bindings import nvrtc

        real_size = nvrtc.nvrtcGetCUBINSize
        real_cubin = nvrtc.nvrtcGetCUBIN

        def lowered(program: Any) -> bytes | None:
            ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1] or 0)
            nvrtc.nvrtcGetPTX(program, ptx)
            return self._cubin(ptx.rstrip(b"\0").decode())

        def get_size(program: Any) -> tuple[Any, ...]:
            cubin = lowered(program)
            return (nvrtc.nvrtcResult.NVRTC_SUCCESS, len(cubin)) if cubin else real_size(program)

        def get_cubin(program: Any, buffer: bytes | bytearray) -> tuple[Any, ...]:
            cubin = lowered(program)
            if cubin is None:
                return real_cubin(program, buffer)
            # The bindings write into a bytes object too.
            place: Any = buffer if isinstance(buffer, bytes) else (ctypes.c_char * len(buffer)).from_buffer(buffer)
            ctypes.memmove(place, cubin, min(len(cubin), len(buffer)))
            return (nvrtc.nvrtcResult.NVRTC_SUCCESS,)

        nvrtc.nvrtcGetCUBINSize = get_size
        nvrtc.nvrtcGetCUBIN = get_cubin
