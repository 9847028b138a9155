"""For a weight that no rule of rounding explains: which of its codes are not the nearest, and which lines are blank."""

import torch
from torch import Tensor

from ...weight import RUN, Slice
from ..match import Match
from .marks import Bands, Marked, sums_of_runs, with_marks
from .nearness import FLOAT32_STEPS, Nearness, is_nearest

_FEW_OFF = 0.2
_FAR_WAY = 0.4
"""The share of the codes that are off, and the share of those that are astray. GPTQ's second has reached 0.32."""


class Census:
    def __init__(self, match: Match) -> None:
        self._match = match
        rows, columns = match.weight.shape
        self.off_by_column = torch.zeros(columns)
        self.filled_columns = torch.zeros(columns, dtype=torch.bool)
        """Which hold anything in the checkpoint."""
        self.clean_rows = self.rows_off = self.runs_off = self.codes_astray = 0
        self.has_a_lone_stray = False
        """Whether a code is astray in a row that is mostly rounded to nearest."""
        self.off: Marked | None = None
        self.is_nearest_in_float32 = match.source.is_exact
        self._rows_astray = 0
        self._off_in_rows_astray = torch.zeros(columns)
        self._blank_rows = torch.zeros(rows, dtype=torch.bool)
        self._ordinary_by_column = torch.zeros(columns)

    def add(self, part: Slice) -> None:
        filled_rows = self._count_values(part)
        self.is_nearest_in_float32 = self.is_nearest_in_float32 and is_nearest(part, FLOAT32_STEPS)
        nearness = Nearness(part, self._match.uncertainty(part))
        if self.is_nearest_in_float32 or not nearness.off.sum():
            self.clean_rows += int(filled_rows.sum())
        else:
            self._count_codes(part, nearness.off, nearness.astray, filled_rows)

    @property
    def is_nearest(self) -> bool:
        """Under a scale of zero no code is off, so a blank row counts too."""
        return not self.off and not self._blank_rows.any()

    @property
    def has_a_first_column(self) -> bool:
        """GPTQ rounds one column to nearest, before it has any error to pass on."""
        return bool((self._off_in_rows_astray[self.filled_columns] <= self._rows_astray / 30).any())

    @property
    def was_changed_after_rounding(self) -> bool:
        """A small change before rounding gives a value its other neighbour. After it, half go the far way."""
        off = float(self.off_by_column.double().sum())
        return off < _FEW_OFF * len(self._blank_rows) * len(self.off_by_column) and self.codes_astray > _FAR_WAY * off

    @property
    def blank_lines(self) -> tuple[Tensor, Tensor]:
        """The rows and the columns that hold nothing, where the original has elements of ordinary size."""
        return self._blank_rows, (self._ordinary_by_column > len(self._blank_rows) / 10) & ~self.filled_columns

    def _count_codes(self, part: Slice, off: Tensor, astray: Tensor, filled_rows: Tensor) -> None:
        self.off = with_marks(self.off, part, off)
        self.off_by_column += off.sum(dim=0).cpu()
        astray_by_row = astray.sum(dim=1)
        self._off_in_rows_astray += (astray_by_row.sign() @ off).cpu()
        runs_off, astray_by_row = torch.stack((sums_of_runs(off).sign_().sum(dim=1), astray_by_row)).long().cpu()
        self.rows_off += int(runs_off.count_nonzero())
        self.clean_rows += int(((runs_off == 0) & filled_rows).sum())
        self.runs_off += int(runs_off.sum())
        self.codes_astray += int(astray_by_row.sum())
        self.has_a_lone_stray |= bool((runs_off[astray_by_row > 0] <= off.shape[1] / RUN / 5).any())
        self._rows_astray += int(astray_by_row.count_nonzero())

    def _count_values(self, part: Slice) -> Tensor:
        """Gives the rows that hold anything."""
        held = part.decoded.abs()
        filled_rows, filled_columns = (held.sum(dim=axis).cpu() != 0 for axis in (1, 0))
        self.filled_columns |= filled_columns
        if not (filled_rows.all() and self.filled_columns.all()):
            sizes = part.x.abs()
            is_ordinary = sizes.gt_(Bands(sizes.mean(dim=1), self._match.band).mean()[:, None])
            self._blank_rows[part.rows.start : part.rows.stop] = (is_ordinary.sum(dim=1).cpu() > 0) & ~filled_rows
            self._ordinary_by_column += is_ordinary.sum(dim=0).cpu()
        return filled_rows
