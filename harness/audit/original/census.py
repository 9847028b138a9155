"""One pass over a weight that no rule of rounding explains: which of its codes are not the nearest."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..flaws import Flaw
from ..weights import Part
from .pairs import Pair, difference, relative, squares
from .rounding import codes_off

RUN = 16


class Marked(NamedTuple):
    """How many blocks have a mark, and the marks in the first few rows that have one."""

    blocks: int
    rows: range
    marks: Tensor

    def shown_in(self, flaw: Flaw, pair: Pair) -> Flaw:
        part = pair.part(self.rows)
        return replace(flaw.at(part, part.task.split(self.marks)), blocks=self.blocks)


def with_marks(earlier: Marked | None, part: Part, marks: Tensor) -> Marked | None:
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


@dataclass
class Census:
    """A code is off if it is not the nearest, and astray if it is not even one of the value's two neighbours."""

    off_by_column: Tensor
    off_where_astray: Tensor
    """The same, in the rows that have a code astray."""
    live_columns: Tensor
    """Which hold an element of ordinary size in the original."""
    filled_columns: Tensor
    """Which hold anything in the checkpoint."""
    blank_rows: Tensor
    """Which hold nothing in the checkpoint, and such an element in the original."""
    clean_rows: int = 0
    rows_off: int = 0
    rows_astray: int = 0
    runs_off: int = 0
    codes_astray: int = 0
    has_a_lone_stray: bool = False
    """Whether a code is astray in a row that is mostly rounded to nearest."""
    off: Marked | None = None
    errors: float = 0.0
    sizes: float = 0.0
    lean: float = 0.0

    @property
    def error(self) -> float:
        return relative(self.errors, self.sizes)

    @property
    def shrinkage(self) -> float:
        """By what share the weight as a whole is too small."""
        return -self.lean / self.sizes if self.sizes else 0.0

    @property
    def has_a_first_column(self) -> bool:
        """GPTQ rounds one column to nearest, before it has any error to pass on."""
        return bool((self.off_where_astray[self.filled_columns] <= self.rows_astray / 10).any())


def census_of(pair: Pair) -> Census:
    rows, columns = pair.weight.shape
    marks = (torch.zeros(length, dtype=torch.bool) for length in (columns, columns, rows))
    census = Census(torch.zeros(columns), torch.zeros(columns), *marks)
    for part in pair.parts():
        _count(census, part, *codes_off(part, pair.doubt(part)))
    return census


def _count(census: Census, part: Part, off_marks: Tensor, astray_marks: Tensor) -> None:
    """In numpy, which reduces marks many times as fast as torch does."""
    off, astray = off_marks.numpy(), astray_marks.numpy()
    sizes = part.task.x.float().abs()
    live, filled = sizes.numpy() > float(sizes.mean()), part.decoded.numpy() != 0
    runs_off = by_runs(off_marks).numpy().view("u8").any(axis=2)
    is_astray = astray.any(axis=1)
    census.off_by_column += torch.from_numpy(off.sum(axis=0, dtype="i4"))
    census.off_where_astray += torch.from_numpy(off[is_astray].sum(axis=0, dtype="i4"))
    census.live_columns |= torch.from_numpy(live.any(axis=0))
    census.filled_columns |= torch.from_numpy(filled.any(axis=0))
    census.blank_rows[part.rows.start : part.rows.stop] = torch.from_numpy(live.any(axis=1) & ~filled.any(axis=1))
    census.clean_rows += int((filled.any(axis=1) & ~runs_off.any(axis=1)).sum())
    census.rows_off += int(runs_off.any(axis=1).sum())
    census.rows_astray += int(is_astray.sum())
    census.runs_off += int(runs_off.sum())
    census.codes_astray += int(astray.sum(dtype="i4"))
    census.has_a_lone_stray |= bool((runs_off[is_astray].mean(axis=1) <= 0.2).any())
    census.off = with_marks(census.off, part, off_marks)
    differences = difference(part)
    census.errors += squares(differences)
    census.lean += float(differences.flatten() @ part.task.x.float().flatten())
    census.sizes += squares(part.task.x)
