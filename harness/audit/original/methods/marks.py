"""What the passes over a weight share: runs of 16, bands of rows, and the place of the first mark."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...flaws import Flaw
from ...weight import RUN, Slice
from ..match import Match


class Marked(NamedTuple):
    """How many blocks have a mark, and the marks in the first few rows that have one."""

    blocks: int
    rows: range
    marks: Tensor

    def shown_in(self, flaw: Flaw, match: Match) -> Flaw:
        part = match.part(self.rows)
        return replace(part.showing(flaw, part.task.split(self.marks)), blocks=self.blocks)


def with_marks(earlier: Marked | None, part: Slice, marks: Tensor) -> Marked | None:
    """`marks` are floats."""
    blocks = int(part.task.split(marks.contiguous()).sum(dim=1).count_nonzero())
    if earlier or not blocks:
        return earlier and earlier._replace(blocks=earlier.blocks + blocks)
    step = part.weight.row_multiple
    start = int(marks.sum(dim=1).nonzero()[0]) // step * step
    return Marked(blocks, part.rows[start : start + step], marks[start : start + step].bool().cpu())


def sums_of_runs(matrix: Tensor, run: int = RUN) -> Tensor:
    """One for each of a row's runs. A product is much faster at this than a sum."""
    if missing := -matrix.shape[1] % run:
        matrix = pad(matrix, (0, missing))
    return (matrix.reshape(-1, run) @ matrix.new_ones(run)).view(len(matrix), -1)


class Bands:
    """A figure for each of a part's rows, from those of all the rows in its band."""

    def __init__(self, by_row: Tensor, band: int) -> None:
        self._rows = len(by_row)
        self._table = pad(by_row, (0, -len(by_row) % band), value=torch.nan).view(-1, band)

    def mean(self) -> Tensor:
        return self._spread(self._table.nanmean(dim=1))

    def median(self) -> Tensor:
        return self._spread(self._table.nanmedian(dim=1).values)

    def greatest(self) -> Tensor:
        return self._spread(self._table.nan_to_num(0).amax(dim=1))

    def _spread(self, by_band: Tensor) -> Tensor:
        return by_band[:, None].expand_as(self._table).flatten()[: self._rows]
