"""A few rows of a weight, decoded in the ways that the statistics need."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .....backends.spec.grid import ceil_div, round_up
from ...flaws import Flaw
from ...weight import Slice, Weight

_ELEMENTS = 2**18
_FEWEST_ROWS = 32
_MOST_ROWS = 256


@dataclass(frozen=True, eq=False)
class RowSample:
    weight: Weight
    rows: range

    @staticmethod
    def of(weight: Weight, first: int = 0, count: int | None = None) -> "RowSample":
        """At least so many rows from this one on, as far as the weight has them."""
        height, width = weight.shape
        count = count or min(max(_ELEMENTS // width, _FEWEST_ROWS), _MOST_ROWS)
        step = weight.row_multiple
        return RowSample(weight, range(first // step * step, min(round_up(first + count, step), height)))

    @staticmethod
    def at_the_end(weight: Weight) -> "RowSample":
        return RowSample.of(weight, max(weight.shape[0] - _FEWEST_ROWS, 0), _FEWEST_ROWS)

    def misread(self, *causes: str) -> Iterator[tuple["RowSample", Flaw]]:
        """The same rows under each misreading that has one of these causes."""
        return ((RowSample(other, self.rows), flaw) for other, flaw in self.weight.misread() if flaw.id in causes)

    @cached_property
    def part(self) -> Slice:
        return self.weight.part(self.rows)

    @cached_property
    def values(self) -> Tensor:
        """NaN and Inf are found elsewhere, and count as zeros here."""
        values = self.weight.values(self.rows) if self.weight.groups else self.part.decoded
        return values.nan_to_num(0, 0, 0)

    @cached_property
    def counts(self) -> Tensor:
        """How often each byte occurs among the unpacked codes."""
        codes = self.part.output.codes.view(torch.uint8).flatten()
        return codes.bincount(minlength=256)

    @property
    def uses_its_levels(self) -> bool:
        """A model of fewer bits, such as a ternary one, may be stored in wider codes."""
        return int(self.counts.count_nonzero()) > min(2 ** (self.weight.format.recipe.element.bits - 1), 32)

    @cached_property
    def steps(self) -> Tensor:
        """The values before they are scaled, with one block to a row."""
        task, output = self.part.task, self.part.output
        element = task.recipe.element
        steps = element.decode(task.split(output.codes.view(torch.uint8), element.zero_code))
        return steps if output.zero_points is None else steps - task.per_block(output.zero_points)[:, None]

    @cached_property
    def scales(self) -> Tensor:
        """The size of each block's scale, as a matrix in which the blocks lie as they do in the weight."""
        task = self.part.task
        scales = task.per_block(self.part.output.scales)
        scales = task.recipe.scale_format.decode(scales) if task.recipe.scale_format else scales
        down = ceil_div(len(self.rows), task.grid.block_rows)
        return scales.abs().reshape(1 if len(scales) % down else down, -1)

    @cached_property
    def column_sizes(self) -> Tensor:
        return self.values.square().mean(dim=0).sqrt()
