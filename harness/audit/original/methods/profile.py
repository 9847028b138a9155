"""For a weight that no rule of rounding explains: how large its errors are, by row, by column and by run of 16."""

from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ...weight import RUN, Slice
from ..match import Match, median_ratio, relative
from .marks import Bands, Marked, sums_of_runs, with_marks
from .nearness import LEAST_FP16

_GROSS = 4
"""How far a lost run's error stands above those of its row and of its columns."""
_MOVED_FAR = 3
_SHARED_DIRECTIONS = 2
_SHARED = 0.75
"""The share of a run's squared error that must lie in those directions. By chance it does so once in 16,000 runs."""
_MOST_EXCUSED = 16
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
    def shrinkage(self) -> float:
        """By what share the weight as a whole is too small."""
        sizes = float(self.rows.sizes.sum())
        return -float(self.rows.lean.sum()) / sizes if sizes else 0.0

    @property
    def ratio_of_light_rows(self) -> float:
        light = ~self.heavy_rows
        return relative(float(self.rows.errors[light].sum()), float(self.rows.ideal[light].sum()))

    @property
    def median_ratio(self) -> float:
        return median_ratio(self.rows.errors, self.rows.ideal)

    def outlier_loss(self, is_compensated: bool, least: float) -> float:
        """The largest share that an element has lost, of those that are `least` times the greatest or more.

        Where massive activations come together, GPTQ trades their weights off, which shows in the rest of the row or
        the column. There only an element that is wholly gone counts.
        """
        sizes, errors, *places = self.outliers
        losses = errors / sizes
        counts = sizes >= sizes.max() * least if len(sizes) else sizes > 0
        for lines, place in zip((self.rows, self.columns), places, strict=True) if is_compensated else ():
            elsewhere = lines.errors.index_add(0, place.long(), errors.double().square(), alpha=-1)
            counts &= (elsewhere <= _GROSS**2 * lines.ideal)[place.long()] | ((losses - 1).abs() < 0.02)
        return float(losses[counts].max()) if counts.any() else 0.0

    @property
    def usual_ideal_error(self) -> float:
        """That of the median row, which a few great elements do not dilute."""
        return median_ratio(self.rows.ideal, self.rows.sizes)


class Profiler:
    def __init__(self, match: Match) -> None:
        self._match = match
        self._by_row: list[Tensor] = []
        self._by_column = torch.zeros(len(fields(Lines)), match.weight.shape[1], dtype=torch.float64)
        self._heavy_rows: list[Tensor] = []
        self._outliers = [torch.empty(4, 0)]
        self._lost: Marked | None = None
        self._lost_in_light_rows: Marked | None = None

    def add(self, part: Slice) -> None:
        x, d, band = part.x, part.difference, self._match.band
        ideal = self._match.ideal(part)
        sizes, squares, products = x.abs(), x.square(), d * x
        terms = (squares, d.square(), ideal, products, products.square(), self._slack(part, sizes), d)
        by_row, by_column = (
            torch.stack([x.new_zeros(x.shape[1 - axis]) if term is None else term.sum(dim=axis) for term in terms])
            for axis in (1, 0)
        )
        self._by_row.append(by_row.cpu().double())
        self._by_column += by_column.cpu()

        amax = sizes.amax(dim=1)
        is_heavy = amax > _HEAVY * Bands(amax, band).median()
        self._heavy_rows.append(is_heavy.cpu())
        rms = Bands(by_row[0] / x.shape[1], band).mean().sqrt()
        least = torch.maximum(_OUTLIER * rms, Bands(amax, band).greatest() / 4)
        if len(rows := (amax > least).nonzero()[:, 0]):
            among, columns = (sizes[rows] > least[rows, None]).nonzero().T
            rows = rows[among]
            found = (sizes[rows, columns], d[rows, columns].abs(), part.rows.start + rows, columns)
            self._outliers.append(torch.stack(found).cpu())

        if (marks := _lost_runs(part, squares, products, ideal, band)) is not None:
            self._lost = with_marks(self._lost, part, marks)
            marks = marks * ~is_heavy[:, None] * _beyond_gptq(part, ideal, band)
            self._lost_in_light_rows = with_marks(self._lost_in_light_rows, part, _unshared(part, marks, band))

    def _slack(self, part: Slice, sizes: Tensor) -> Tensor | None:
        uncertainty = self._match.uncertainty(part)
        if part.weight.has_fp16_scales:
            coarsest = LEAST_FP16 / 2 * part.task.recipe.element.largest
            return sizes * (coarsest if uncertainty is None else uncertainty + coarsest)
        return None if uncertainty is None else sizes * uncertainty

    def profile(self) -> ErrorProfile:
        rows, columns = Lines(*torch.cat(self._by_row, dim=1)), Lines(*self._by_column)
        outliers = torch.cat(self._outliers, dim=1)
        return ErrorProfile(rows, columns, torch.cat(self._heavy_rows), outliers, self._lost, self._lost_in_light_rows)


def _beyond_gptq(part: Slice, ideal: Tensor, band: int) -> Tensor:
    """GPTQ may move a few of a run's elements far, and may drown a run that is next to nothing."""
    columns = part.x.shape[1]
    errors = pad(part.difference.square(), (0, -columns % RUN)).unflatten(1, (-1, RUN))
    rest = errors.topk(RUN - _MOVED_FAR, largest=False).values.sum(dim=2)
    usual = Bands(sums_of_runs(part.x.square(), RUN).median(dim=1).values, band).median()
    is_gross = (rest > _GROSS**2 * sums_of_runs(ideal, RUN)) & (errors.sum(dim=2) > usual[:, None] / _GROSS**2)
    return is_gross.repeat_interleave(RUN, dim=1)[:, :columns]


def _unshared(part: Slice, marks: Tensor, band: int) -> Tensor:
    """Without the few runs whose errors have the pattern that the other rows have there, only larger.

    A massive activation's error is passed on to the next columns in one pattern, and GPTAQ makes much of that.
    """
    for first in (marks.any(dim=1).nonzero() // band * band).unique().tolist():
        own = marks[first : first + band]
        if len(places := own[:, ::RUN].nonzero().tolist()) > _MOST_EXCUSED:
            continue
        is_marked = own.any(dim=1)
        for row, run in places:
            columns = slice(run * RUN, (run + 1) * RUN)
            errors = normalize(part.difference[first : first + band, columns], dim=1).nan_to_num(0)
            others = errors[~is_marked].cpu()
            if len(others) >= RUN == errors.shape[1]:
                directions = torch.linalg.eigh(others.T @ others).eigenvectors[:, -_SHARED_DIRECTIONS:]
                if (errors[row].cpu() @ directions).square().sum() > _SHARED:
                    own[row, columns] = 0
    return marks


def _lost_runs(part: Slice, squares: Tensor, products: Tensor, ideal: Tensor, band: int) -> Tensor | None:
    """GPTQ leaves large errors in some elements, rows and columns, so a run is held against all three."""
    run = part.weight.shortest_loss
    sums = partial(sums_of_runs, run=run)
    x, d = part.x, part.difference
    sizes = sums(squares)
    is_unlike = sums(products).abs_() > 0.7 * sizes
    if not is_unlike.any():
        return None
    is_unlike &= sums(d.abs().gt_(x.abs() / 2)) > run / 2
    errors, ideal = sums(d * d), sums(ideal)
    ratios = (errors / ideal.maximum(ideal.mean(dim=1, keepdim=True) / 4)).nan_to_num(0)
    is_unlike &= ratios > _GROSS**2
    if not is_unlike.any():
        return None
    for first in (is_unlike.any(dim=1).nonzero() // band * band).unique().tolist():
        rows = slice(first, first + band)
        own = ratios[rows]
        for axis in (1, 0):
            own = own / own.median(dim=axis, keepdim=True).values.clamp(min=1)
        is_unlike[rows] &= (own > _GROSS**2) & (errors[rows] > sizes[rows].median() * 1e-6)
    return is_unlike.repeat_interleave(run, dim=1)[:, : x.shape[1]].float()
