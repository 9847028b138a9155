"""One pass over a weight that no rule of rounding explains: which of its codes are not the nearest."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...flaws import Flaw
from ...weight import Slice
from ..match import Match, difference, relative, squares
from .rounding import codes_off

RUN = 16


class Marked(NamedTuple):
    """How many blocks have a mark, and the marks in the first few rows that have one."""

    blocks: int
    rows: range
    marks: Tensor

    def shown_in(self, flaw: Flaw, match: Match) -> Flaw:
        part = match.part(self.rows)
        return replace(part.showing(flaw, part.task.split(self.marks)), blocks=self.blocks)


def with_marks(earlier: Marked | None, part: Slice, marks: Tensor) -> Marked | None:
    if not marks.numpy().any():
        return earlier
    blocks = int(part.task.split(marks.contiguous()).numpy().any(axis=1).sum())
    if earlier:
        return earlier._replace(blocks=earlier.blocks + blocks)
    step = part.weight.row_multiple
    start = int(marks.numpy().any(axis=1).argmax()) // step * step
    return Marked(blocks, part.rows[start : start + step], marks[start : start + step].clone())


def by_runs(matrix: Tensor) -> Tensor:
    """With an axis more, for each row's runs of 16."""
    if missing := -matrix.shape[1] % RUN:
        matrix = pad(matrix, (0, missing))
    return matrix.view(len(matrix), -1, RUN)


class Census:
    """A code is off if it is not the nearest, and astray if it is not even one of the value's two neighbours.

    Marks are counted in numpy, which does that many times as fast as torch.
    """

    def __init__(self, match: Match) -> None:
        rows, columns = match.weight.shape
        self.off_by_column = np.zeros(columns, int)
        self.filled_columns = np.zeros(columns, bool)
        """Which hold anything in the checkpoint."""
        self.clean_rows = self.rows_off = self.runs_off = self.codes_astray = 0
        self.has_a_lone_stray = False
        """Whether a code is astray in a row that is mostly rounded to nearest."""
        self.off: Marked | None = None
        self._rows_astray = 0
        self._off_in_rows_astray = np.zeros(columns, int)
        self._blank_rows = np.zeros(rows, bool)
        self._ordinary_by_column = np.zeros(columns, int)
        self._errors = self._sizes = self._lean = 0.0
        for part in match.parts():
            self._count_codes(part, *codes_off(part, match.uncertainty(part)))
            self._count_values(part)

    @property
    def error(self) -> float:
        return relative(self._errors, self._sizes)

    @property
    def is_nearest(self) -> bool:
        """Under a scale of zero no code is off, so a blank row counts too."""
        return not self.off and not self._blank_rows.any()

    @property
    def shrinkage(self) -> float:
        """By what share the weight as a whole is too small."""
        return -self._lean / self._sizes if self._sizes else 0.0

    @property
    def has_a_first_column(self) -> bool:
        """GPTQ rounds one column to nearest, before it has any error to pass on."""
        return bool((self._off_in_rows_astray[self.filled_columns] <= self._rows_astray / 30).any())

    @property
    def blank_lines(self) -> tuple[Tensor, Tensor]:
        """The rows and the columns that hold nothing, where the original has elements of ordinary size."""
        is_ordinary = self._ordinary_by_column > len(self._blank_rows) / 10
        return torch.from_numpy(self._blank_rows), torch.from_numpy(is_ordinary & ~self.filled_columns)

    def _count_codes(self, part: Slice, off_marks: Tensor, astray_marks: Tensor) -> None:
        off, astray = off_marks.numpy(), astray_marks.numpy()
        runs_off = np.count_nonzero(by_runs(off_marks).numpy().view("u8").any(axis=2), axis=1)
        is_astray = astray.any(axis=1)
        self.off = with_marks(self.off, part, off_marks)
        self.off_by_column += off.sum(axis=0, dtype="i4")
        self.rows_off += int(np.count_nonzero(runs_off))
        self.clean_rows += int(np.count_nonzero((runs_off == 0) & part.decoded.numpy().any(axis=1)))
        self.runs_off += int(runs_off.sum())
        self.codes_astray += int(np.count_nonzero(astray))
        self.has_a_lone_stray |= bool((runs_off[is_astray] <= off.shape[1] / RUN / 5).any())
        self._rows_astray += int(np.count_nonzero(is_astray))
        self._off_in_rows_astray += off[is_astray].sum(axis=0, dtype="i4")

    def _count_values(self, part: Slice) -> None:
        x, differences = part.task.x.float(), difference(part)
        sizes = x.abs()
        is_ordinary = np.greater(sizes.numpy(), float(sizes.mean()))
        is_filled = np.not_equal(part.decoded.numpy(), 0)
        self.filled_columns |= is_filled.any(axis=0)
        self._blank_rows[part.rows.start : part.rows.stop] = is_ordinary.any(axis=1) & ~is_filled.any(axis=1)
        self._ordinary_by_column += is_ordinary.sum(axis=0, dtype="i4")
        self._errors += squares(differences)
        self._sizes += squares(x)
        self._lean += float(differences.flatten() @ x.flatten())
