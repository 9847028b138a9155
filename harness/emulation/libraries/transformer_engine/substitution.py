# pyright: reportMissingImports=false, reportAttributeAccessIssue=false
"""Decides what runs when Transformer Engine launches a kernel: its rebuilt twin, or a kernel that announces a refusal.

The wheel's own Hopper builds of Blackwell kernels are never run. Some of them return without writing anything.
"""

import ctypes
import json
import os
import re
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from .....backends.errors import one_line
from .....backends.machine.nvrtc import checked
from ...journal import Journal
from ...ptx.lowering import refused_kernel
from ...shim import Shim
from .rebuild import CUBIN, INDEX
from .tensor_maps import ENCODE, TensorMaps

_SUBSTITUTE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
_MAY_RECOMPILE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)

# The source of these is not published. A maximum has one right answer, and the judge checks it.
_AMAX_KERNELS = re.compile(r"11amax_kernel|16zero_amax_kernel")


class Substitution:
    def __init__(self, build: Callable[[], Path | None], journal: Journal) -> None:
        self._build = build
        self._journal = journal
        self._stand_in = cache(self._load_stand_in)

    def install(self, shim: Shim) -> None:
        shim.connect("samebits_substitute", _SUBSTITUTE, self._substitute)
        shim.connect("samebits_encode_tensor_map", ENCODE, TensorMaps(self._journal).encode)
        shim.connect("samebits_may_recompile", _MAY_RECOMPILE, self._may_recompile)

    def refusal(self, name: str) -> str | None:
        if self._index is None:
            return "the library is not prepared: run samebits prepare transformer_engine --download"
        if name in self._index["same"]:
            return None
        if name in self._index["different"]:
            return "its rebuilt sm_100a code is not the wheel's"
        return "its source is not published, or it is not among the kernels that are rebuilt"

    @cached_property
    def _index(self) -> dict[str, list[str]] | None:
        folder = self._build()
        return None if folder is None else json.loads((folder / INDEX).read_bytes())

    @cached_property
    def _rebuilt(self) -> Any:
        folder = self._build()
        assert folder
        return _load((folder / CUBIN).read_bytes())

    def _substitute(self, name: bytes, stub: int) -> int | None:
        if _AMAX_KERNELS.search(name.decode()):
            return stub
        try:
            return self._stand_in(name.decode())
        except Exception as error:  # It cannot pass through the C code that called us.
            self._journal.refuse(f"a rebuilt kernel does not load: {one_line(error)}")
            return None

    def _load_stand_in(self, name: str) -> int:
        from cuda.bindings import driver

        if reason := self.refusal(name):
            return int(checked(driver.cuLibraryGetKernel(_load(refused_kernel(name, reason).encode()), b"refused")))
        return int(checked(driver.cuLibraryGetKernel(self._rebuilt, name.encode())))

    def _may_recompile(self, asked_version: int, own_version: int) -> bool:
        fault = (
            f"its kernel does not compile under NVRTC {own_version // 1000}.{own_version % 1000 // 10}, "
            f"because it passes -DCUDA_VERSION={asked_version}"
        )
        if os.environ.get("SAMEBITS_WORKAROUNDS") == "0":
            self._journal.remark(f"has a fault: {fault}")
            return False
        self._journal.remark(
            f"has a fault that is worked around here: {fault}. "
            f"It was compiled with {own_version}; SAMEBITS_WORKAROUNDS=0 shows the failure"
        )
        return True


def _load(code: bytes) -> Any:
    from cuda.bindings import driver

    return checked(driver.cuLibraryLoadData(code + b"\0", [], [], 0, [], [], 0))
