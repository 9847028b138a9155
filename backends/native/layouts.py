"""The one place that knows how scales are laid out in memory."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..spec.grid import round_up

SCALE_LAYOUTS = ("linear", "128x4", "8x4", "padded", "transposed", "tma", "ue8m0", "amd")
"""docs/your-kernel.md describes each."""
SWIZZLED = ("128x4", "8x4")

# The multiples to which rows and columns are padded.
_TILES = {"128x4": (128, 4), "8x4": (8, 4), "padded": (128, 4), "tma": (4, 1), "ue8m0": (4, 4), "amd": (256, 8)}


def padded_shape(rows: int, columns: int, layout: str) -> tuple[int, int]:
    """The size of a grid of scales with the layout's padding."""
    tile_rows, tile_columns = _TILES.get(layout, (1, 1))
    return round_up(rows, tile_rows), round_up(columns, tile_columns)


def arrange(grid: Tensor, layout: str) -> Tensor:
    """A row-major grid of scales in `layout`, padded with zeros. Tiled layouts are flat."""
    rows, columns = padded_shape(grid.shape[0], grid.shape[1], layout)
    grid = pad(grid, (0, columns - grid.shape[1], 0, rows - grid.shape[0]))
    if layout == "128x4":
        return grid.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).flatten()
    if layout == "8x4":
        return grid.reshape(rows // 8, 8, columns // 4, 4).transpose(1, 2).flatten()
    if layout == "ue8m0":
        return grid.reshape(rows, columns // 4, 4).transpose(0, 1).flatten()
    if layout == "amd":
        return grid.reshape(rows // 32, 2, 16, columns // 8, 2, 4).permute(0, 3, 5, 2, 4, 1).flatten()
    return (grid.T if layout in ("transposed", "tma") else grid).contiguous()


def restore(stored: Tensor, rows: int, columns: int, layout: str) -> Tensor:
    """The inverse of `arrange` for a grid of `rows` by `columns`, with the padding still on."""
    rows, columns = padded_shape(rows, columns, layout)
    if layout == "128x4":
        stored = stored.reshape(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3)
    elif layout == "8x4":
        stored = stored.reshape(rows // 8, columns // 4, 8, 4).transpose(1, 2)
    elif layout == "ue8m0":
        stored = stored.reshape(columns // 4, rows, 4).transpose(0, 1)
    elif layout == "amd":
        stored = stored.reshape(rows // 32, columns // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    elif layout in ("transposed", "tma"):
        stored = stored.reshape(columns, rows).T
    return shaped(stored, (rows, columns))


def shaped(stored: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`reshape`, without the cost of a view where nothing changes."""
    return stored if stored.shape == shape else stored.reshape(shape)


def cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return matrix if matrix.shape == (rows, columns) else matrix[:rows, :columns]


def covers(stored: Tensor, rows: int, columns: int) -> bool:
    return stored.ndim == 2 and stored.shape[0] >= rows and stored.shape[1] >= columns


def reshapes(stored: Tensor, rows: int, columns: int, flat: bool = False) -> bool:
    """Whether `stored` can only mean this matrix: axes may be split or merged, but not exchanged."""
    exchanged = not flat and stored.shape == (columns, rows) and rows != columns and min(rows, columns) > 1
    return stored.numel() == rows * columns and not exchanged


def margin(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Everything outside the top left `rows` by `columns`, flat."""
    return torch.cat((matrix[:rows, columns:].flatten(), matrix[rows:].flatten()))
