"""Counter-based random numbers that are the same on every device, machine and torch version.

Number i of a draw is an integer hash of i and the draw's key. Floats are made from it with operations that IEEE 754
rounds the same way everywhere, so there is no logarithm or cosine: normal values come from a table.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from statistics import NormalDist

import torch
from torch import Tensor

from ..backends.spec.grid import chunks

_WORD = 0xFFFFFFFF


def _mix(word: Tensor) -> Tensor:
    word = (word ^ (word >> 16)) * 0x21F0AAAD & _WORD
    word = (word ^ (word >> 15)) * 0x735A2D97 & _WORD
    return word ^ (word >> 15)


def hashed(key: tuple[int, int], start: int, stop: int, device: torch.device) -> Tensor:
    """32-bit words, held as int64."""
    counter = torch.arange(start, stop, device=device)
    return _mix((_mix((counter & _WORD) ^ key[0]) + (counter >> 32) + key[1]) & _WORD)


@cache
def quantiles(device: torch.device) -> Tensor:
    """|z| at the tail probabilities m / 2^31, for each float32 m from 1 to 2^31 that has five mantissa bits.

    Beside each stands the step to the next. Rounding to 2^-20 hides the last digits of the platform's logarithm.
    """
    tails = [2.0 ** (step // 32 - 31) * (1 + step % 32 / 32) for step in range(31 * 32 + 1)]
    values = [round(-NormalDist().inv_cdf(tail / 2) * 2**20) / 2**20 for tail in tails]
    table = torch.tensor([*values, 0.0], dtype=torch.float32)
    return torch.stack((table[:-1], table.diff()), dim=1).to(device)


def to_normal(words: Tensor) -> Tensor:
    bits = ((words >> 1) | 1).float().view(torch.int32)
    cell = (bits >> 18) - 127 * 32
    within = (bits & 0x3FFFF).float() * 2.0**-18
    low, step = (column.index_select(0, cell) for column in quantiles(words.device).T)
    magnitude = low + step * within
    return torch.where(words & 1 == 1, -magnitude, magnitude)


def to_uniform(words: Tensor) -> Tensor:
    return (words >> 8).float() * 2.0**-24


class Stream:
    """Successive draws under one label. Changing the order of draws changes stored cases, so don't."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._draws = 0

    def key(self) -> tuple[int, int]:
        self._draws += 1
        digest = hashlib.sha256(f"{self._label}/{self._draws}".encode()).digest()
        return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")

    def fill(self, out: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """One draw, written into a contiguous tensor a chunk at a time."""
        key = self.key()
        flat = out.view(-1)
        for part in chunks(len(flat), 1, out.device):
            flat[part] = convert(hashed(key, part.start, part.stop, out.device))
        return out

    def normal(self, *shape: int) -> Tensor:
        return self.fill(torch.empty(shape, dtype=torch.float64), to_normal)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self.fill(torch.empty(shape, dtype=torch.float64), to_uniform) * (high - low) + low

    def integers(self, *shape: int, low: int = 0, high: int) -> Tensor:
        """From `low` up to, not including, `high`."""
        return self.fill(torch.empty(shape, dtype=torch.int64), lambda words: words % (high - low) + low)

    def choice(self, *shape: int, of: Sequence[float] | Tensor) -> Tensor:
        return torch.as_tensor(of, dtype=torch.float64)[self.integers(*shape, high=len(of))]

    def signs(self, *shape: int) -> Tensor:
        return self.choice(*shape, of=(1, -1))
