"""The tools with which input families are drawn: a recipe's blocks, as float64 rows on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.spec import Recipe
from ..backends.spec.formats import E4M3, Format, raw_bits
from ..backends.spec.grid import Grid
from .stream import Stream


def midpoints(format: Format) -> Tensor:
    levels = torch.tensor(format.levels, dtype=torch.float64)
    return (levels[:-1] + levels[1:]) / 2


def power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)


class Canvas:
    def __init__(self, recipe: Recipe, grid: Grid, dtype: torch.dtype, seed: int, stream: Stream) -> None:
        self.recipe = recipe
        self.dtype = dtype
        self.seed = seed
        self.draw = stream
        self.grid = grid
        self.count = grid.count
        self.size = grid.size
        self.shape = (self.count, self.size)
        self.narrow = dtype == torch.float16
        self.target = recipe.target / 2 if recipe.has_zero_points else recipe.target
        """The element value of a block's amax."""
        self.amax: float | None = None
        """The tensor's amax, once a family has chosen one."""

    def rounded(self, values: Tensor) -> Tensor:
        """The nearest finite values of the input's dtype."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).float().to(self.dtype).double()

    def nudged(self, values: Tensor, ulps: Sequence[int]) -> Tensor:
        """Rounded, then moved by a number of ulps drawn from `ulps`."""
        bits = raw_bits(self.rounded(values.abs()).to(self.dtype))
        moved = (bits + self.draw.choice(*values.shape, of=ulps).to(bits.dtype)).clamp(min=0).view(self.dtype)
        return self.rounded(moved.double().nan_to_num(torch.inf)).copysign(values)

    def kind(self, kinds: int) -> Tensor:
        """Deals the blocks out among `kinds` kinds, as a column."""
        return (torch.arange(self.count)[:, None] + self.seed) % kinds

    def powers(self, low: int, high: int) -> Tensor:
        """A power of two for each block, with its exponent from `low` to `high`."""
        return power_of_two(self.draw.integers(self.count, 1, low=low, high=high + 1))

    def mantissas(self) -> Tensor:
        return self.draw.uniform(self.count, 1, low=1, high=2)

    def per_scale(self, column: Tensor) -> Tensor:
        """One value for each block, made equal where blocks share a scale."""
        return column[:1].expand_as(column) if self.recipe.blocking.one_scale else column

    def ordinary_powers(self) -> Tensor:
        """Block magnitudes that are clear of every floor and of overflow."""
        return self.per_scale(self.powers(-4, 14) if self.narrow else self.powers(-12, 30))

    def choose_amax(self, exact: bool) -> float:
        """For two levels of scales. If `exact`, an amax that makes the tensor's scale a power of two."""
        amax = self.recipe.numerator * power_of_two(self.draw.integers(1, low=-3, high=4))
        self.amax = self.rounded(amax if exact else amax * self.draw.uniform(1, low=1, high=2)).item()
        return self.amax

    def units(self, exact: bool) -> Tensor:
        """What one unit of the element format is worth in each block. If `exact`, all are powers of two."""
        recipe = self.recipe
        if recipe.two_level:
            tensor_scale = self.choose_amax(exact) / recipe.numerator
            scales = self.powers(-9, 8) if exact else self.draw.choice(self.count, 1, of=E4M3.values[1:121])
            return scales * tensor_scale
        powers = self.ordinary_powers()
        if exact or recipe.scales_are_powers_of_two:
            return powers / 2.0**recipe.element.max_exponent
        return self.rounded(powers * self.per_scale(self.mantissas())) / self.target

    def under(self, amaxes: Tensor, values: Tensor | None = None) -> Tensor:
        """Blocks with the given amaxes, each at a random place. The rest is `values`, or else uniform."""
        if values is None:
            values = self.draw.uniform(*self.shape, low=-1) * amaxes
        places = self.draw.integers(self.count, 1, high=self.size)
        return values.clamp(-amaxes, amaxes).scatter(1, places, amaxes * self.draw.signs(self.count, 1))

    def finish(self, blocks: Tensor) -> Tensor:
        """In the input's dtype, with the chosen tensor amax in the last block: of each row, if rows stand alone."""
        if self.amax is not None:
            blocks = blocks.clamp(-self.amax, self.amax)
            blocks[-1, 0] = self.amax
            if self.recipe.has_amax and not self.recipe.is_one_tensor:
                blocks.view(self.grid.down, self.grid.across, self.size)[:, -1, 0] = self.amax
        return torch.where(blocks.isfinite(), self.rounded(blocks), blocks).float().to(self.dtype)
