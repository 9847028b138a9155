"""How a recipe cuts a tensor into blocks."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch.nn.functional import pad

from .recipes import Recipe
from .tensors import HoldsTensors

_LARGEST_CPU_CHUNK = 2**20


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def next_power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@dataclass(frozen=True)
class Grid:
    """A tensor seen as a matrix of blocks, numbered in row-major order.

    Leading axes fold into rows. Codebooks see the flattened tensor as one row. Blocks at the edges may be short.
    """

    shape: tuple[int, ...]
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    down: int
    across: int
    scale_shape: tuple[int, ...]

    @staticmethod
    @lru_cache(maxsize=256)
    def of(recipe: Recipe, shape: tuple[int, ...]) -> "Grid":
        blocking = recipe.blocking
        is_one_row = blocking.flat or not shape
        rows = 1 if is_one_row else math.prod(shape[:-1])
        columns = math.prod(shape) if is_one_row else shape[-1]
        block_rows = blocking.rows
        if blocking.whole_column:
            block_rows = max(shape[1] if recipe.experts == "masked" and len(shape) == 3 else rows, 1)
        block_columns = max(columns, 1) if blocking.whole_row else blocking.columns
        down = ceil_div(rows, block_rows)
        across = ceil_div(columns, block_columns)
        scale_shape = (across,) if blocking.flat else (down, across)
        if blocking.one_scale:
            scale_shape = (1, 1)
        return Grid(tuple(shape), rows, columns, block_rows, block_columns, down, across, scale_shape)

    @property
    def count(self) -> int:
        return self.down * self.across

    @property
    def size(self) -> int:
        return self.block_rows * self.block_columns

    @property
    def ragged(self) -> bool:
        return self.count * self.size != self.rows * self.columns

    def split(self, tensor: torch.Tensor, fill: int = 0) -> torch.Tensor:
        """One block per row, with short blocks filled up. A view where the layout allows."""
        matrix = tensor.reshape(self.rows, self.columns)
        if self.ragged:
            margins = (0, -self.columns % self.block_columns, 0, -self.rows % self.block_rows)
            matrix = pad(matrix, margins, value=fill)
        tiles = matrix.reshape(self.down, self.block_rows, self.across, self.block_columns)
        blocks = tiles.transpose(1, 2).reshape(self.count, self.size)
        return blocks.contiguous() if self.block_rows > 1 else blocks

    def join(self, blocks: torch.Tensor) -> torch.Tensor:
        """The inverse of `split`."""
        tiles = blocks.reshape(self.down, self.across, self.block_rows, self.block_columns).transpose(1, 2)
        matrix = tiles.reshape(self.down * self.block_rows, self.across * self.block_columns)
        return matrix[: self.rows, : self.columns].reshape(self.shape).contiguous()

    def span(self, block: int) -> tuple[range, range]:
        """The rows and columns of the matrix that a block covers."""
        top = block // self.across * self.block_rows
        left = block % self.across * self.block_columns
        rows = range(top, min(top + self.block_rows, self.rows))
        return rows, range(left, min(left + self.block_columns, self.columns))

    def inside(self, blocks: torch.Tensor) -> torch.Tensor:
        """For the numbered blocks, which positions hold an element rather than filling."""
        position = torch.arange(self.size, device=blocks.device)
        row = (blocks // self.across * self.block_rows)[:, None] + position // self.block_columns
        column = (blocks % self.across * self.block_columns)[:, None] + position % self.block_columns
        return (row < self.rows) & (column < self.columns)


@dataclass(frozen=True, eq=False)
class Blocks(HoldsTensors):
    """Blocks to quantize, one per row. They need not come from one tensor. Most fields are columns."""

    x: torch.Tensor
    """In the input's dtype, unless they were transformed, with short blocks filled up."""
    amax: torch.Tensor
    """The amax of each block's tensor, row or expert, where a scale comes from that."""
    short: torch.Tensor
    """Whether each block is short."""
    tensor_scale: torch.Tensor | None = None
    """This and the next three are the task's operands, for each block."""
    global_scale: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    least: torch.Tensor | None = None
    """This and the next are the ends of the tensor's range, where its one scale comes from that."""
    greatest: torch.Tensor | None = None
    live: torch.Tensor | None = None
    """With experts: whether each block holds any of their tokens."""
    uncertainty: torch.Tensor | None = None
    """After a transform, shaped as `x`: how far from each element the kernel's own may lie."""
    noise: torch.Tensor | None = None
    """For stochastic rounding, shaped as `x`: from 0 to 1, added to each magnitude in steps of the format."""
    input_dtype: torch.dtype | None = None
    """Where `x` is a transform's float32 result."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the kernel's input."""
        return self.input_dtype or self.x.dtype

    def __getitem__(self, rows: slice | torch.Tensor) -> "Blocks":
        return self.map(lambda tensor: tensor[rows])

    @cached_property
    def finite(self) -> torch.Tensor:
        """A block's largest magnitude is NaN if any is, and is many times as quick to find on a CPU."""
        x = self.x
        return x.abs().amax(dim=1).isfinite() if x.numel() and x.itemsize > 1 else x.isfinite().all(dim=1)


def chunks(count: int, size: int, device: torch.device) -> list[slice]:
    """Runs of blocks that bound temporary memory: small enough for the CPU's caches, large enough to fill a GPU."""
    elements = 2**25 if device.type == "cuda" else min(2**17 * max(torch.get_num_threads(), 2), _LARGEST_CPU_CHUNK)
    step = max(1, elements // size)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
