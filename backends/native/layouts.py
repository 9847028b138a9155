"""The one place that knows how codes are packed and how scales are laid out in memory."""

from pathlib import Path

import torch
from torch.nn.functional import pad

from ..machine import nvrtc
from ..spec.grid import ceil_div, round_up

NIBBLE_ORDERS = ("low", "high")
"""Which nibble holds the even-indexed element."""

SCALE_LAYOUTS = ("linear", "128x4", "8x4", "padded", "transposed")
"""`128x4` and `8x4` are swizzled tiles. `padded` is row-major, padded as for 128x4 tiles."""

SWIZZLED = ("128x4", "8x4")

_UNPACK = Path(__file__).with_name("unpack_nibbles.cu")
_TILE_ROWS = {"128x4": 128, "8x4": 8, "padded": 128}


def pack(codes: torch.Tensor, first: str) -> torch.Tensor:
    """Two codes a byte along the last axis. An odd length gains a zero nibble."""
    codes = pad(codes, (0, codes.shape[-1] % 2))
    even, odd = codes[..., 0::2], codes[..., 1::2]
    return even | (odd << 4) if first == "low" else odd | (even << 4)


def unpack(packed: torch.Tensor, first: str) -> torch.Tensor:
    if nvrtc.accelerates(packed):
        codes = packed.new_empty((*packed.shape[:-1], 2 * packed.shape[-1]))
        arguments = (packed, codes, packed.numel(), int(first == "high"))
        nvrtc.kernel(_UNPACK).launch(ceil_div(packed.numel(), 256 * 8), 256, *arguments)
        return codes
    low, high = packed & 15, packed >> 4
    return torch.stack((low, high) if first == "low" else (high, low), dim=-1).flatten(-2)


def padded_shape(rows: int, columns: int, layout: str) -> tuple[int, int]:
    """The size of a grid of scales with the layout's padding."""
    if layout in _TILE_ROWS:
        return round_up(rows, _TILE_ROWS[layout]), round_up(columns, 4)
    return rows, columns


def arrange(grid: torch.Tensor, layout: str) -> torch.Tensor:
    """A row-major grid of scales in `layout`, padded with zeros. Swizzled layouts are flat."""
    rows, columns = padded_shape(grid.shape[0], grid.shape[1], layout)
    grid = pad(grid, (0, columns - grid.shape[1], 0, rows - grid.shape[0]))
    if layout == "128x4":
        return grid.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).flatten()
    if layout == "8x4":
        return grid.reshape(rows // 8, 8, columns // 4, 4).transpose(1, 2).flatten()
    return (grid.T if layout == "transposed" else grid).contiguous()


def restore(stored: torch.Tensor, rows: int, columns: int, layout: str) -> torch.Tensor:
    """The inverse of `arrange` for a grid of `rows` by `columns`, with the padding still on."""
    rows, columns = padded_shape(rows, columns, layout)
    if layout == "128x4":
        stored = stored.reshape(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3)
    elif layout == "8x4":
        stored = stored.reshape(rows // 8, columns // 4, 8, 4).transpose(1, 2)
    elif layout == "transposed":
        stored = stored.reshape(columns, rows).T
    return shaped(stored, (rows, columns))


def shaped(stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`reshape`, without the cost of a view where nothing changes."""
    return stored if stored.shape == shape else stored.reshape(shape)


def margin(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Everything outside the top left `rows` by `columns`, flat."""
    return torch.cat((matrix[:rows, columns:].flatten(), matrix[rows:].flatten()))
