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
    return fields if width == 8 else regrouped(fields, width, 8, high_first)


def unpack(data: Tensor, width: int, high_first: bool = False) -> Tensor:
    if width != 4:
        return data if width == 8 else regrouped(data, 8, width, high_first)
    if nvrtc.accelerates(data):
        nibbles = data.new_empty((*data.shape[:-1], 2 * data.shape[-1]))
        nvrtc.kernel(_UNPACK).launch(ceil_div(data.numel(), 256 * 8), 256, data, nibbles, data.numel(), int(high_first))
        return nibbles
    low, high = data & 15, data >> 4
    return torch.stack((high, low) if high_first else (low, high), dim=-1).flatten(-2)


def regrouped(fields: Tensor, old_width: int, new_width: int, high_first: bool) -> Tensor:
    """The same stream of bits, cut into fields of another width. It is the slow way, which serves every width."""

    def shifts(width: int) -> Tensor:
        ascending = torch.arange(width, dtype=torch.uint8, device=fields.device)
        return ascending.flip(0) if high_first else ascending

    stream = ((fields[..., None] >> shifts(old_width)) & 1).flatten(-2)
    count = ceil_div(stream.shape[-1], new_width)
    stream = pad(stream, (0, -stream.shape[-1] % new_width)).unflatten(-1, (count, new_width))
    return (stream << shifts(new_width)).sum(dim=-1, dtype=torch.uint8)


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
