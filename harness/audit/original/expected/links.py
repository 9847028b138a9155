"""Factors that have moved from one weight's rows to the next one's columns, with no norm between them.

No tensor holds these, so they are fitted. One set serves both weights, which is what makes them cancel.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...files.wiring import Link
from ...weight import Matrix
from ..changes import Scale
from ..devices import moved, runs_on
from ..match import FIRST_LOOK, misfit_of
from ..model import Original
from ..rows import OriginalRows

_NOTICEABLE = 0.03
"""The share of the squared error that factors must take away in a sample, for them to be fitted at all."""
_LOOSE = 0.5
"""A factor that is as uncertain as this was fitted to noise."""


class Fit(NamedTuple):
    """For each row or column, how many times the expected one it is."""

    factors: Tensor
    uncertainty: Tensor
    """Infinite where nothing is known."""
    gain: float = 0.0
    """The share of the squared error that the factors take away, beyond what they take of any noise."""


class End(NamedTuple):
    """One of a link's two weights, with what it should hold if no factors have moved."""

    matrix: Matrix
    source: OriginalRows
    axis: int
    """Along which its channels lie: 0 for rows, 1 for columns."""
    sample: range
    shows_channels: bool
    """Where a running rotation follows, no line of the stored weight is one channel."""


class Links:
    def __init__(
        self, original: Original, source_under: Callable[[Matrix, Scale | None], OriginalRows | None], device: str
    ) -> None:
        """`source_under` gives what a matrix should hold, if its end of its link had certain factors."""
        self._checkpoint = original.checkpoint
        self._source_under = source_under
        self._device = device
        self._fits = lru_cache(maxsize=1024)(self._fit)

    def scale_of(self, matrix: Matrix) -> Scale | None:
        """For the writer's outputs, or for the reader's inputs."""
        link = self._checkpoint.wiring.link_of(matrix.module)
        scales = self._fits(link, matrix.expert or 0) if link else None
        return scales[matrix.module == link.reader] if link and scales else None

    def _fit(self, link: Link, expert: int) -> tuple[Scale, Scale] | None:
        writer, reader = self._end(link.writer, expert, is_writer=True), self._end(link.reader, expert, is_writer=False)
        if not writer or not reader:
            return None
        width = writer.matrix.shape[writer.axis]
        channels = self._checkpoint.wiring.channels(link, width, reader.matrix.shape[reader.axis])
        if channels is None or all(_fitted(end, [end.sample]).gain <= _NOTICEABLE for end in (writer, reader)):
            return None

        unknown = Fit(torch.ones(width), torch.full((width,), torch.inf))
        by_writer, own = self._fitted_to_all(writer), self._fitted_to_all(reader)
        factors = unknown.factors.index_put((channels,), 1 / own.factors)
        by_reader = Fit(factors, unknown.uncertainty.index_put((channels,), own.uncertainty))
        is_surer = by_writer.uncertainty < by_reader.uncertainty
        surest = by_writer.factors.where(is_surer, by_reader.factors)
        by_both = Fit(surest, by_writer.uncertainty.minimum(by_reader.uncertainty))

        # Where the two ends disagree, following one of them leaves the fault in one weight.
        best, least = None, self._cost((writer, reader), _scales(link, unknown, channels))
        for fit in (by_both, by_writer, by_reader):
            scales = _scales(link, fit, channels)
            cost = self._cost((writer, reader), scales)
            # One factor for a whole weight is no smoothing, unless the other end does cancel it.
            is_uniform = scales[1].factors.log().std() < _NOTICEABLE
            if cost < (1 - _NOTICEABLE) * least and not (is_uniform and cost >= 1):
                best, least = scales, cost
            if least < 1:
                break
        return best

    def _fitted_to_all(self, end: End) -> Fit:
        there = end._replace(matrix=moved(end.matrix, self._device), source=moved(end.source, self._device))
        return _fitted(there, list(runs_on(end.matrix, self._device)))

    def _cost(self, ends: tuple[End, End], scales: tuple[Scale, Scale]) -> float:
        """Each end that does not fit adds 1. Uncertainty is left out, since it would make any fit look better."""
        cost = 0.0
        for end, scale in zip(ends, scales, strict=True):
            source = self._source_under(end.matrix, replace(scale, uncertainty=0.0))
            cost += min(misfit_of(end.matrix, source, end.sample), 1) ** 2 if source else 1
        return cost

    def _end(self, name: str, expert: int, is_writer: bool) -> End | None:
        matrices = self._checkpoint.matrices(name)
        source = self._source_under(matrices[expert], None) if expert < len(matrices) else None
        if source is None:
            return None
        matrix = matrices[expert]
        is_rotated = self._checkpoint.reader.rotations.at(name, "output" if is_writer else "input")
        # In a fused weight the last rows are the link's.
        sample = list(matrix.runs(FIRST_LOOK))[-1 if is_writer else 0]
        return End(matrix, source, int(source.transposed == is_writer), sample, not is_rotated)


def _scales(link: Link, fit: Fit, channels: Tensor) -> tuple[Scale, Scale]:
    """For the writer and for the reader. Only the rows that feed the reader may have a factor."""
    is_known = (fit.uncertainty < _LOOSE) & torch.isin(torch.arange(len(fit.uncertainty)), channels)
    factors, uncertainty = fit.factors.where(is_known, 1.0), fit.uncertainty.where(is_known, 0.0)
    return Scale(factors, link.reader, uncertainty), Scale(1 / factors[channels], link.writer, uncertainty[channels])


def _fitted(end: End, runs: list[range]) -> Fit:
    """By least squares, for each of its channels."""
    matrix, source, axis = end.matrix, end.source, end.axis
    if not end.shows_channels:
        return Fit(torch.ones(matrix.shape[axis]), torch.full((matrix.shape[axis],), torch.inf))
    pieces = []
    for rows in runs:
        x = source.expected_of(matrix, rows).float()
        d = matrix.values(rows) - x
        products = d * x
        terms = (x * x, d * d, products, products.square())
        pieces.append(torch.stack([term.sum(dim=1 - axis) for term in terms]).cpu().double())
    sizes, errors, lean, spread = torch.stack(pieces).sum(dim=0) if axis else torch.cat(pieces, dim=1)
    length = matrix.shape[1] if axis == 0 else sum(map(len, runs))
    factors = 1 + lean / sizes
    left = (errors - lean.square() / sizes).clamp(min=0)
    noise = left / (sizes * factors.square())
    # Five standard errors, and what rounding takes from a line's size.
    uncertainty = 5 * (noise / max(length - 1, 1)).sqrt() + 2 * noise
    uncertainty = torch.where(factors > 0, uncertainty, torch.inf).nan_to_num(torch.inf, torch.inf)
    gain = ((lean.square() - spread) / sizes)[uncertainty < _LOOSE].sum() / errors.sum()
    return Fit(factors.float(), uncertainty.float(), float(gain.nan_to_num(0)))
