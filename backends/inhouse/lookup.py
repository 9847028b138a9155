"""Nearest-entry search in a codebook as one table look-up.

A float32's bits, with the magnitude inverted for negatives, form a key that sorts as the floats do. The keys are cut
into cells so narrow that none holds two midpoints. A cell's entry is chosen so that `(entry + key) >> shift` is the
number of midpoints below the value: the carry into the high bits happens exactly at the cell's midpoint.
"""

import ctypes
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch

from ..spec.formats import Format


@dataclass(frozen=True)
class Lookup:
    table: torch.Tensor
    """int32, indexed by `(key >> shift) + len(table) // 2`."""
    shift: int
    permutation: int
    """For a 4-bit map that is not sorted: the code of each rank, a nibble each, lowest rank first. Otherwise 0."""

    @cached_property
    def middle(self) -> torch.Tensor:
        """The table from the cell of key 0 on."""
        return self.table[len(self.table) // 2 :]


@cache
def lookup(format: Format, device: torch.device) -> Lookup:
    values = np.array(format.values, dtype=np.float32)
    order = np.argsort(values, kind="stable")
    bits = ((values[order][:-1] + values[order][1:]) / np.float32(2)).view(np.int32).astype(np.int64)
    first_above = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) + 1
    shift = next(shift for shift in range(22, 0, -1) if len(np.unique(first_above >> shift)) == len(first_above))

    starts = np.arange(-(2**31), 2**31, 2**shift)
    rank = np.searchsorted(first_above, starts, side="right")
    distance = np.append(first_above, 2**40)[rank] - starts
    entries = (rank << shift) + np.maximum(2**shift - distance, 0) - starts
    unsorted = (order != np.arange(len(order))).any()
    permutation = sum(int(code) << 4 * rank for rank, code in enumerate(order)) if unsorted else 0
    return Lookup(torch.from_numpy(entries.astype(np.int32)).to(device), shift, ctypes.c_int64(permutation).value)
