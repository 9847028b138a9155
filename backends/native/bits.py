"""From bytes to fields of 1 to 8 bits, and back. Fields run along the last axis, and each is held in a byte."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..machine import nvrtc
from ..spec.grid import ceil_div

_UNPACK = Path(__file__).with_name("unpack_nibbles.cu")


def pack(fields: Tensor, width: int, high_first: bool = False) -> Tensor:
    """The first field takes a byte's lowest bits, or its highest. The last byte is filled up with zeros."""
    if width == 4:
        nibbles = pad(fields, (0, fields.shape[-1] % 2)) & 15
        first, second = nibbles[..., 0::2], nibbles[..., 1::2]
        return second | (first << 4) if high_first else first | (second << 4)
    return fields if width == 8 else _gathered(fields, width, high_first)


def unpack(data: Tensor, width: int, high_first: bool = False) -> Tensor:
    if width == 2:
        return torch.stack([data >> shift & 3 for shift in (0, 2, 4, 6)[:: -1 if high_first else 1]], -1).flatten(-2)
    if width != 4:
        return data if width == 8 else _spread(data, width, high_first)
    if nvrtc.accelerates(data):
        nibbles = data.new_empty((*data.shape[:-1], 2 * data.shape[-1]))
        nvrtc.kernel(_UNPACK).launch(ceil_div(data.numel(), 256 * 8), 256, data, nibbles, data.numel(), int(high_first))
        return nibbles
    low, high = data & 15, data >> 4
    return torch.stack((high, low) if high_first else (low, high), dim=-1).flatten(-2)


def _spread(data: Tensor, width: int, high_first: bool) -> Tensor:
    """Eight fields lie in `width` bytes. In a word of 64 bits, three halvings move each into a byte of its own."""
    words = _in_words(data, width, high_first)
    for count, lane in ((4, 32), (2, 16), (1, 8)):
        mask = _mask(count * width, 2 * lane)
        words = (words & mask) | (((words >> (count * width)) & mask) << lane)
    return _in_bytes(words, 8, high_first)[..., : ceil_div(8 * data.shape[-1], width)]


def _gathered(fields: Tensor, width: int, high_first: bool) -> Tensor:
    words = _in_words(fields, 8, high_first)
    for count, lane in ((1, 8), (2, 16), (4, 32)):
        mask = _mask(count * width, 2 * lane)
        words = (words & mask) | (((words >> lane) & mask) << (count * width))
    return _in_bytes(words, width, high_first)[..., : ceil_div(fields.shape[-1] * width, 8)].contiguous()


def _mask(ones: int, period: int) -> int:
    return sum((2**ones - 1) << start for start in range(0, 64, period))


def _in_words(data: Tensor, size: int, high_first: bool) -> Tensor:
    """Each run of `size` bytes as one int64, whose lowest byte is the run's first or its last."""
    count = ceil_div(data.shape[-1], size)
    runs = pad(data, (0, count * size - data.shape[-1])).unflatten(-1, (count, size))
    words = data.new_zeros((*runs.shape[:-1], 8))
    words[..., :size] = runs.flip(-1) if high_first else runs
    return words.view(torch.int64)


def _in_bytes(words: Tensor, size: int, high_first: bool) -> Tensor:
    runs = words.view(torch.uint8)[..., :size]
    return (runs.flip(-1) if high_first else runs).flatten(-2)


def signed(fields: Tensor, width: int, unsigned: bool) -> Tensor:
    """As int8, from integers in two's complement, or counted up from the lowest. A wider byte stays out of range."""
    if unsigned:
        return (fields - 2 ** (width - 1)).view(torch.int8)
    if width == 8:
        return fields.view(torch.int8)
    return torch.where(fields >> (width - 1) == 1, fields | (256 - 2**width), fields).view(torch.int8)


def as_bytes(stored: Tensor) -> Tensor:
    """A view that changes nothing still costs microseconds, and a fast kernel's whole call takes about fifty."""
    if stored.dtype == torch.uint8:
        return stored
    if stored.element_size() == 1:
        return stored.view(torch.uint8)
    leading = stored.shape[:-1]
    width = stored.element_size() * (stored.shape[-1] if stored.ndim else 1)
    return stored.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).view(*leading, width)
