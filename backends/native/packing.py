"""The one place that knows how codes are packed. Everything here takes and gives matrices of bytes."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..machine import nvrtc
from ..spec.grid import ceil_div, round_up

PACKINGS = ("low", "high", "gguf", "rows", "int32", "awq")
"""docs/your-kernel.md describes each."""
IN_WORDS = ("int32", "awq")

_UNPACK = Path(__file__).with_name("unpack_nibbles.cu")
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_AWQ_PLACES = tuple(map(_AWQ_ORDER.index, range(8)))


def packed_shape(rows: int, columns: int, packing: str | None, bits: int, block: int) -> tuple[int, int]:
    """In bytes. `block` is the number of columns that share a scale."""
    if packing == "rows":
        return ceil_div(rows, 2), columns
    if packing == "gguf":
        return rows, round_up(columns, block) // 2
    if packing in IN_WORDS:
        return rows, 4 * ceil_div(columns * bits, 32)
    return rows, ceil_div(columns, 2) if packing else columns


def pack(codes: Tensor, packing: str, bits: int = 4, block: int = 32) -> Tensor:
    """What does not fill a byte, a block or a word is filled up with zeros."""
    if packing == "rows":
        return pack(codes.T, "low").T.contiguous()
    multiple = {"gguf": block, "int32": 32 // bits, "awq": 8}.get(packing, 2)
    codes = pad(codes, (0, -codes.shape[-1] % multiple))
    if bits == 8:
        return codes
    if packing == "gguf":
        codes = codes.unflatten(-1, (-1, 2, block // 2)).transpose(-1, -2).flatten(-3)
    elif packing == "awq":
        codes = codes.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
    even = codes[..., 0::2] & 15
    odd = codes[..., 1::2] & 15
    return odd | (even << 4) if packing == "high" else even | (odd << 4)


def unpack(packed: Tensor, packing: str, bits: int = 4, block: int = 32) -> Tensor:
    if bits == 8:
        return packed
    if packing == "rows":
        return _nibbles(packed.T, high_first=False).T
    codes = _nibbles(packed, high_first=packing == "high")
    if packing == "gguf":
        return codes.unflatten(-1, (-1, block // 2, 2)).transpose(-1, -2).flatten(-3)
    if packing == "awq":
        return codes.unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2)
    return codes


def signed(fields: Tensor, bits: int, unsigned: bool) -> Tensor:
    """As int8, from bytes that each hold one integer: in two's complement, or counted up from the lowest."""
    if unsigned:
        return (fields - 2 ** (bits - 1)).view(torch.int8)
    if bits == 8:
        return fields.view(torch.int8)
    return torch.where(fields >> 3 == 1, fields | 0xF0, fields).view(torch.int8)


def _nibbles(packed: Tensor, high_first: bool) -> Tensor:
    if nvrtc.accelerates(packed):
        codes = packed.new_empty((*packed.shape[:-1], 2 * packed.shape[-1]))
        arguments = (packed, codes, packed.numel(), int(high_first))
        nvrtc.kernel(_UNPACK).launch(ceil_div(packed.numel(), 256 * 8), 256, *arguments)
        return codes
    low = packed & 15
    high = packed >> 4
    return torch.stack((high, low) if high_first else (low, high), dim=-1).flatten(-2)
