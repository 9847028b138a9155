"""One pass over a weight that no rule of rounding explains: its errors by row, by column and by run of 16."""

from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..flaws import Flaw
from ..weights import Part
from .pairs import Pair, difference, median_ratio, relative
from .rounding import codes_off

RUN = 16
_GROSS = 4
"""How far a lost run's error stands above those of its row and of its columns."""
_OUTLIER = 12
"""How many times the RMS of its part an element must be for the model to hang on it."""
_HEAVY = 4
"""How many times the usual amax a row must have for GPTQ to be allowed any error in it. Such a row writes one of the
model's massive activations, and GPTQ gives up the rest of the row to get that one product right."""


@dataclass(frozen=True)
class Lines:
    """Sums over each row, or over each column. `x` is the expected value and `d` the difference from it."""

    sizes: Tensor
    """Of x^2."""
    errors: Tensor
    """Of d^2."""
    ideal: Tensor
    """Of what d^2 is after rounding to nearest."""
    lean: Tensor
    """Of d * x, which is near 0 unless the line has been scaled."""
    spread: Tensor
    """Of (d * x)^2, which says how near."""
    slack: Tensor
    """Of |x| times the doubt in x, which is the lean that says nothing."""
    drift: Tensor
    """Of d."""
    off: Tensor
    """How many codes are not the nearest."""

    @property
    def matter(self) -> Tensor:
        """Which lines rounding to nearest keeps, of those that are not next to nothing."""
        return (self.ideal < self.sizes / 4) & (self.sizes > self.sizes.median() * 1e-6)

    @property
    def blank(self) -> Tensor:
        return self.matter & (self.sizes + 2 * self.lean + self.errors < self.sizes / 10)

    def scaled_beyond(self, share: float) -> Tensor:
        """Which lines are surely larger or smaller than they should be, by more than this share."""
        is_large = self.lean.abs() - self.slack > share * self.sizes + 2 * self.ideal  # Rounding shrinks what is small.
        return self.matter & is_large & (self.lean.square() > 25 * self.spread)

    @property
    def share_of_factors(self) -> float:
        """How much of the squared error a factor for each line would take away, beyond what it takes of any noise."""
        lean = (self.lean.abs() - self.slack).clamp(min=0)
        return float(((lean.square() - self.spread) / self.sizes)[self.matter].sum() / self.errors.sum())

    def share_of_offsets(self, length: int) -> float:
        """The same, of a constant added to each line."""
        return float((self.drift.square() - self.errors).sum() / length / self.errors.sum())


class Marked(NamedTuple):
    """How many blocks have a mark, and the marks in the first few rows that have one."""

    blocks: int
    rows: range
    marks: Tensor

    def shown_in(self, flaw: Flaw, pair: Pair) -> Flaw:
        part = pair.part(self.rows)
        return replace(flaw.at(part, part.task.split(self.marks)), blocks=self.blocks)


@dataclass
class Profile:
    rows: Lines
    columns: Lines
    off_where_astray: Tensor
    """For each column, how many codes are not the nearest, in the rows that have a code beyond both neighbours."""
    heavy_rows: list[Tensor] = field(default_factory=list)
    """Marks, for each part."""
    rows_astray: int = 0
    codes_astray: int = 0
    runs_off: int = 0
    has_a_lone_stray: bool = False
    """Whether a code is beyond both neighbours in a row that is mostly rounded to nearest."""
    outlier_loss: float = 0.0
    """The largest share that one of the weight's greatest elements has lost."""
    places: dict[str, Marked] = field(default_factory=dict)
    """The blocks that hold a code that is `off`, a run that is `lost`, or one that is `lost in a light row`."""

    @property
    def error(self) -> float:
        return relative(float(self.rows.errors.sum()), float(self.rows.sizes.sum()))

    @property
    def ideal_error(self) -> float:
        return relative(float(self.rows.ideal.sum()), float(self.rows.sizes.sum()))

    @property
    def ratio(self) -> float:
        """The error over that of rounding to nearest."""
        return relative(float(self.rows.errors.sum()), float(self.rows.ideal.sum()))

    @property
    def ratio_of_light_rows(self) -> float:
        light = ~torch.cat(self.heavy_rows)
        return relative(float(self.rows.errors[light].sum()), float(self.rows.ideal[light].sum()))

    @property
    def median_ratio(self) -> float:
        return median_ratio(self.rows.errors, self.rows.ideal)

    @property
    def shrinkage(self) -> float:
        """By what share the weight as a whole is too small."""
        return -float((self.rows.lean.sum() / self.rows.sizes.sum()).nan_to_num(0))


def profile_of(pair: Pair) -> Profile:
    by_row: list[list[Tensor]] = []
    by_column = torch.zeros(len(fields(Lines)), pair.weight.shape[1], dtype=torch.float64)
    profile = Profile(Lines(*by_column), Lines(*by_column), torch.zeros(pair.weight.shape[1]))
    outliers = []
    for part in pair.parts():
        x, d, ideal = part.task.x.float(), difference(part), pair.ideal(part)
        doubt = pair.doubt(part)
        off, astray = codes_off(part, doubt)
        slack = torch.zeros(()).expand_as(x) if doubt is None else doubt * x.abs()
        products = d * x
        terms = (x.square(), d.square(), ideal, products, products.square(), slack, d, off.float())
        by_row.append([term.sum(dim=1).double() for term in terms])
        by_column += torch.stack([term.sum(dim=0) for term in terms])
        _count_strays(profile, off, astray)
        outliers.append(_outliers(x, d))
        amax = x.abs().amax(dim=1)
        is_heavy = amax > _HEAVY * amax.median()
        profile.heavy_rows.append(is_heavy)
        lost = _lost_runs(x, d, ideal)
        for kind, marks in (("off", off), ("lost", lost), ("lost in a light row", lost & ~is_heavy[:, None])):
            _note(profile.places, kind, part, marks)
    profile.rows = Lines(*map(torch.cat, zip(*by_row, strict=True)))
    profile.columns = Lines(*by_column)
    sizes, losses = torch.cat(outliers, dim=1)
    if len(sizes):
        profile.outlier_loss = float(losses[sizes >= sizes.max() / 4].max())
    return profile


def _count_strays(profile: Profile, off: Tensor, astray: Tensor) -> None:
    runs_off = _by_runs(off.float()) > 0
    rows = astray.any(dim=1)
    profile.runs_off += int(runs_off.sum())
    profile.codes_astray += int(astray.sum())
    profile.rows_astray += int(rows.sum())
    profile.off_where_astray += off[rows].sum(dim=0)
    profile.has_a_lone_stray |= bool((runs_off[rows].float().mean(dim=1) <= 0.2).any())


def _outliers(x: Tensor, d: Tensor) -> Tensor:
    """Two rows: their sizes, and the share of each that is error."""
    sizes = x.abs()
    marks = sizes > max(_OUTLIER * float(sizes.square().mean().sqrt()), float(sizes.max()) / 4)
    return torch.stack((sizes[marks], d[marks].abs() / sizes[marks]))


def _lost_runs(x: Tensor, d: Tensor, ideal: Tensor) -> Tensor:
    """GPTQ leaves large errors in some elements, rows and columns, so a run is held against all three."""
    sizes, errors, ideal, lean = map(_by_runs, (x * x, d * d, ideal, d * x))
    is_unlike = lean.abs() > 0.7 * sizes
    if is_unlike.any():
        is_unlike &= _by_runs((d.abs() > x.abs() / 2).float()) > RUN / 2
        ratios = (errors / ideal.maximum(ideal.mean(dim=1, keepdim=True) / 4)).nan_to_num(0)
        for axis in (1, 0):
            ratios = ratios / ratios.median(dim=axis, keepdim=True).values.clamp(min=1)
        is_unlike &= (ratios > _GROSS**2) & (errors > sizes.median() * 1e-6)
    return is_unlike.repeat_interleave(RUN, dim=1)[:, : x.shape[1]]


def _by_runs(matrix: Tensor) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % RUN)).view(len(matrix), -1, RUN).sum(dim=2)


def _note(places: dict[str, Marked], kind: str, part: Part, marks: Tensor) -> None:
    if not marks.any():
        return
    blocks = int(part.task.split(marks.contiguous()).any(dim=1).sum())
    if earlier := places.get(kind):
        places[kind] = earlier._replace(blocks=earlier.blocks + blocks)
    else:
        step = part.weight.row_multiple
        start = int(marks.any(dim=1).nonzero()[0]) // step * step
        places[kind] = Marked(blocks, part.rows[start : start + step], marks[start : start + step].clone())
