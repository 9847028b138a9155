"""One pass over a weight that bears a method's mark: how large its errors are, by row, by column and by run of 16."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ..match import Match, difference, median_ratio, relative
from .census import RUN, Marked, by_runs, with_marks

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
    """Of |x| times the uncertainty in x, which is the lean that says nothing."""
    drift: Tensor
    """Of d."""

    @property
    def matter(self) -> Tensor:
        """Which lines rounding to nearest keeps, of those that are not next to nothing."""
        return (self.ideal < self.sizes / 4) & (self.sizes > self.sizes.median() * 1e-6)

    @property
    def blank(self) -> Tensor:
        return self.matter & (self.sizes + 2 * self.lean + self.errors < self.sizes / 10)

    def scaled_beyond(self, share: Tensor | float) -> Tensor:
        """Which lines are surely larger or smaller than they should be, by more than this share."""
        is_large = self.lean.abs() - self.slack > share * self.sizes + 2 * self.ideal  # Rounding shrinks what is small.
        return self.matter & is_large & (self.lean.square() > 25 * self.spread)

    @property
    def share_of_factors(self) -> float:
        """How much of the squared error a factor for each line would take away, beyond what it takes of any noise."""
        lean = (self.lean.abs() - self.slack).clamp(min=0)
        gains = ((lean.square() - self.spread) / self.sizes)[self.matter].sort().values
        # A few lines are judged on their own, since GPTQ does scale those of massive activations.
        return float(gains[: len(gains) - len(gains) // 100].sum() / self.errors.sum())

    def share_of_offsets(self, length: int) -> float:
        """The same, of a constant added to each line."""
        return float((self.drift.square() - self.errors).sum() / length / self.errors.sum())


@dataclass(frozen=True)
class ErrorProfile:
    rows: Lines
    columns: Lines
    heavy_rows: Tensor
    outliers: Tensor
    """For each of the weight's greatest elements: its size, its error, its row and its column."""
    lost: Marked | None
    """The blocks that hold a run of values unlike the original's."""
    lost_in_light_rows: Marked | None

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
        light = ~self.heavy_rows
        return relative(float(self.rows.errors[light].sum()), float(self.rows.ideal[light].sum()))

    @property
    def median_ratio(self) -> float:
        return median_ratio(self.rows.errors, self.rows.ideal)

    def outlier_loss(self, is_compensated: bool) -> float:
        """The largest share that one of the greatest elements has lost.

        Where massive activations come together, GPTQ trades their weights off, which shows in the rest of the row or
        the column. There only an element that is wholly gone counts.
        """
        sizes, errors, *places = self.outliers
        losses = errors / sizes
        counts = sizes >= sizes.max() / 4 if len(sizes) else sizes > 0
        for lines, place in zip((self.rows, self.columns), places, strict=True) if is_compensated else ():
            elsewhere = lines.errors.index_add(0, place.long(), errors.double().square(), alpha=-1)
            counts &= (elsewhere <= _GROSS**2 * lines.ideal)[place.long()] | ((losses - 1).abs() < 0.02)
        return float(losses[counts].max()) if counts.any() else 0.0

    @property
    def usual_ideal_error(self) -> float:
        """That of the median row, which a few great elements do not dilute."""
        return median_ratio(self.rows.ideal, self.rows.sizes)


def profile_of(match: Match) -> ErrorProfile:
    by_row: list[list[Tensor]] = []
    by_column = torch.zeros(len(fields(Lines)), match.weight.shape[1], dtype=torch.float64)
    heavy_rows, outliers = [], []
    lost = lost_in_light_rows = None
    for part in match.parts():
        x, d, ideal = part.task.x.float(), difference(part), match.ideal(part)
        uncertainty = match.uncertainty(part)
        products = d * x
        slack = torch.zeros_like(x) if uncertainty is None else uncertainty * x.abs()
        terms = (x.square(), d.square(), ideal, products, products.square(), slack, d)
        by_row.append([term.sum(dim=1).double() for term in terms])
        by_column += torch.stack([term.sum(dim=0) for term in terms])
        outliers.append(_outliers(x, d, part.rows.start))
        amax = x.abs().amax(dim=1)
        heavy_rows.append(amax > _HEAVY * amax.median())
        if (marks := _lost_runs(x, d, ideal)) is not None:
            lost = with_marks(lost, part, marks)
            lost_in_light_rows = with_marks(lost_in_light_rows, part, marks & ~heavy_rows[-1][:, None])
    rows = Lines(*map(torch.cat, zip(*by_row, strict=True)))
    columns = Lines(*by_column)
    return ErrorProfile(rows, columns, torch.cat(heavy_rows), torch.cat(outliers, dim=1), lost, lost_in_light_rows)


def _outliers(x: Tensor, d: Tensor, first_row: int) -> Tensor:
    sizes = x.abs()
    marks = sizes > max(_OUTLIER * float(sizes.square().mean().sqrt()), float(sizes.max()) / 4)
    rows, columns = marks.nonzero().T
    return torch.stack((sizes[marks], d[marks].abs(), first_row + rows, columns))


def _lost_runs(x: Tensor, d: Tensor, ideal: Tensor) -> Tensor | None:
    """GPTQ leaves large errors in some elements, rows and columns, so a run is held against all three."""
    sizes, lean = by_runs(x * x).sum(dim=2), by_runs(d * x).sum(dim=2)
    is_unlike = lean.abs() > 0.7 * sizes
    if not is_unlike.any():
        return None
    is_unlike &= by_runs(d.abs() > x.abs() / 2).sum(dim=2) > RUN / 2
    errors, ideal = by_runs(d * d).sum(dim=2), by_runs(ideal).sum(dim=2)
    ratios = (errors / ideal.maximum(ideal.mean(dim=1, keepdim=True) / 4)).nan_to_num(0)
    for axis in (1, 0):
        ratios = ratios / ratios.median(dim=axis, keepdim=True).values.clamp(min=1)
    is_unlike &= (ratios > _GROSS**2) & (errors > sizes.median() * 1e-6)
    return is_unlike.repeat_interleave(RUN, dim=1)[:, : x.shape[1]]
