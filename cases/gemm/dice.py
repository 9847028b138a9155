"""Random matrices that are the same on every device, and cheap enough to fill a model's weight.

Each row is a window into one long table of hashed words, at a place that is itself drawn from that table.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from ..stream import Stream, hashed

LONGEST_AXIS = 2**18
_WORDS = 2**24


@cache
def _table(device: torch.device) -> Tensor:
    return (hashed((0x6E44, 0x1B57), 0, 2 * LONGEST_AXIS, device) >> 8).int()


@lru_cache(maxsize=512)
def _constants(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


class Dice:
    """Successive draws under one label. Changing the order of draws changes stored cases, so don't."""

    def __init__(self, label: str, device: torch.device) -> None:
        self.device = device
        self._stream = Stream(label)

    def number(self, below: int) -> int:
        return self._stream.key()[0] % below

    def integers(self, rows: int, columns: int, low: int, high: int) -> Tensor:
        """Int32, from `low` to `high` inclusive."""
        table = _table(self.device)
        first = self.number(LONGEST_AXIS)
        starts = table[first : first + rows] % LONGEST_AXIS
        return table.unfold(0, columns, 1).index_select(0, starts).remainder_(high - low + 1).add_(low)

    def choice(self, rows: int, columns: int, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.looked_up(self.integers(rows, columns, 0, len(values) - 1), values, dtype)

    def looked_up(self, places: Tensor, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return _constants(tuple(values), dtype, self.device).index_select(0, places.flatten()).view(places.shape)

    def mantissas(self, rows: int, columns: int) -> Tensor:
        """Float32, from 1 up to 2."""
        return ((self.integers(rows, columns, 0, _WORDS - 1) >> 1) | 0x3F800000).view(torch.float32)

    def cycling(self, rows: int, columns: int, count: int) -> Tensor:
        """Numbers below `count`, all of which come up in any run of that many rows of a column."""
        return (self.along(rows)[:, None] + self.integers(1, columns, 0, count - 1)) % count

    def evenly(self, rows: int, columns: int, share: float) -> Tensor:
        """True in that share of each row's places, which are spread evenly along it."""
        return (self.integers(rows, 1, 0, 4095) + self.along(columns) * 2531) & 4095 < int(share * 4096)

    def along(self, length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=self.device)


def powers_of_two(exponents: Tensor) -> Tensor:
    """Float32, down to 2^-127."""
    return torch.where(exponents > -127, (exponents + 127) << 23, 1 << 22).int().view(torch.float32)
