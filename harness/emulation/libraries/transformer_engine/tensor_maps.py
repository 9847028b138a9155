"""Tensor maps of 4-bit elements, which Hopper's driver refuses to encode.

They are encoded as maps of bytes, half as wide, and marked, so that the rewritten kernel halves its coordinate. The
mark goes into the last word of the map. NVIDIA does not document that word, so every map is checked for it.
"""

import ctypes
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ...journal import Journal
from ...ptx.rules import TENSOR_MAP_MARK, TENSOR_MAP_MARK_OFFSET

_UINT8 = 0
_PACKED_4_BIT = 13  # CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B
_NOT_SUPPORTED = 801

ENCODE = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,  # the map
    ctypes.c_int,  # the element type
    ctypes.c_uint32,  # the rank
    ctypes.c_void_p,  # the tensor's address
    ctypes.POINTER(ctypes.c_uint64),  # its sizes, innermost first
    ctypes.c_void_p,  # its strides, in bytes
    ctypes.POINTER(ctypes.c_uint32),  # the box's sizes
    ctypes.c_void_p,  # the steps within the box
    *[ctypes.c_int] * 4,  # interleave, swizzle, L2 promotion and fill
)


class TensorMaps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    @cached_property
    def driver_encode(self) -> Callable[..., int]:
        return ENCODE(("cuTensorMapEncodeTiled", ctypes.CDLL("libcuda.so.1")))

    def encode(
        self, tensor_map: int, dtype: int, rank: int, address: int, sizes: Any, strides: int, box: Any, *rest: int
    ) -> int:
        """Stands in for cuTensorMapEncodeTiled."""
        packed = dtype == _PACKED_4_BIT
        if packed:
            if sizes[0] % 2 or box[0] % 2:
                return self._refuse("a tensor map of 4-bit elements has an odd width")
            dtype = _UINT8
            sizes = (ctypes.c_uint64 * rank)(sizes[0] // 2, *sizes[1:rank])
            box = (ctypes.c_uint32 * rank)(box[0] // 2, *box[1:rank])
        last_word = ctypes.c_uint32.from_address(tensor_map + TENSOR_MAP_MARK_OFFSET)
        last_word.value = 0
        if status := self.driver_encode(tensor_map, dtype, rank, address, sizes, strides, box, *rest):
            return status
        if last_word.value:
            return self._refuse("this driver uses the word of a tensor map in which 4-bit maps are marked")
        if packed:
            last_word.value = TENSOR_MAP_MARK
        return 0

    def _refuse(self, reason: str) -> int:
        self._journal.refuse(reason)
        return _NOT_SUPPORTED
