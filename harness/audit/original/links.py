"""Factors that have moved from one weight's rows to the next one's columns, with no norm between them.

No tensor holds these, so they are fitted. One set serves both weights, which is what makes them cancel.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights import Matrix
from ..wiring import Link
from .changes import Scale
from .model import Original
from .samples import first_rows, misfit_of
from .source import Source

_NOTICEABLE = 0.03
"""The share of the squared error that factors must take away in a sample, for them to be fitted at all."""
_LOOSE = 0.5
"""A fit that leaves such an error in most lines is one to noise."""


class Fit(NamedTuple):
    """For each row or column, how many times the expected one it is."""

    factors: Tensor
    doubt: Tensor
    gain: float
    """The share of the squared error that they take away, beyond what they take of any noise."""


class Links:
    def __init__(self, original: Original, source_under: Callable[[Matrix, Scale | None], Source | None]) -> None:
        """`source_under` gives what a matrix should hold, if its end of its link had certain factors."""
        self._original = original
        self._checkpoint = original.checkpoint
        self._source_under = source_under
        self._scales = lru_cache(maxsize=1024)(self._fit)

    def scale_of(self, matrix: Matrix) -> Scale | None:
        """For the writer's outputs, or for the reader's inputs."""
        link = self._checkpoint.wiring.link_of(matrix.module)
        scales = self._scales(link, matrix.expert or 0) if link else None
        return scales[matrix.module == link.reader] if link and scales else None

    def _fit(self, link: Link, expert: int) -> tuple[Scale, Scale] | None:
        ends = [self._end(name, expert) for name in (link.writer, link.reader)]
        if not ends[0] or not ends[1]:
            return None
        (writer, written), (reader, read) = ends[0], ends[1]
        outputs, inputs = int(written.transposed), int(not read.transposed)
        channels = self._checkpoint.wiring.channels(link, writer.shape[outputs], reader.shape[inputs])
        # Where a running rotation follows, no line of the stored weight is one channel.
        at = self._checkpoint.reader.rotations.at
        usable = (not at(link.writer, "output"), not at(link.reader, "input"))
        last_rows = list(writer.runs(2**16))[-1]
        samples = ((writer, written, outputs, last_rows), (reader, read, inputs, first_rows(reader)))
        gains = (_fitted(matrix, source, axis, [rows]).gain for matrix, source, axis, rows in samples)
        if channels is None or not any(gain > _NOTICEABLE for gain, use in zip(gains, usable, strict=True) if use):
            return None

        unknown = torch.full((writer.shape[outputs],), torch.inf)
        by_writer = by_reader = Fit(torch.ones_like(unknown), unknown, 0.0)
        if usable[0]:
            by_writer = _fitted(writer, written, outputs, list(writer.runs()))
        if usable[1]:
            fit = _fitted(reader, read, inputs, list(reader.runs()))
            factors = by_reader.factors.index_put((channels,), fit.factors.reciprocal())
            by_reader = Fit(factors, unknown.index_put((channels,), fit.doubt), 0.0)
        is_surer = by_writer.doubt < by_reader.doubt
        by_both = Fit(*(torch.where(is_surer, by_writer[each], by_reader[each]) for each in (0, 1)), gain=0.0)

        def scales(fit: Fit, with_doubt: bool) -> tuple[Scale, Scale]:
            is_known = (fit.doubt < _LOOSE) & torch.zeros_like(is_surer).index_fill(0, channels, True)
            factors, doubt = torch.where(is_known, fit.factors, 1.0), torch.where(is_known & with_doubt, fit.doubt, 0.0)
            return Scale(factors, link.reader, doubt), Scale(
                factors[channels].reciprocal(), link.writer, doubt[channels]
            )

        def cost(fit: Fit) -> float:
            """With no doubt, which would make any fit look better."""
            total = 0.0
            for (matrix, _, _, rows), scale in zip(samples, scales(fit, with_doubt=False), strict=True):
                source = self._source_under(matrix, scale)
                total += min(misfit_of(matrix, source, rows), 1) ** 2 if source else 1
            return total

        # Where the two ends disagree, following one of them leaves the fault in one weight.
        best, least = None, cost(Fit(torch.ones_like(unknown), unknown, 0.0))
        for fit in (by_both, by_writer, by_reader):
            if (own := cost(fit)) < 0.97 * least:
                best, least = fit, own
            if least < 1:
                break
        return scales(best, with_doubt=True) if best else None

    def _end(self, name: str, expert: int) -> tuple[Matrix, Source] | None:
        matrices = self._checkpoint.matrices(name)
        source = self._source_under(matrices[expert], None) if expert < len(matrices) else None
        return (matrices[expert], source) if source else None


def _fitted(matrix: Matrix, source: Source, axis: int, runs: list[range]) -> Fit:
    """By least squares, for each line along `axis`: 0 for rows, 1 for columns."""
    pieces = []
    for rows in runs:
        x = source.expected_of(matrix, rows).float()
        d = matrix.values(rows) - x
        products = d * x
        pieces.append(torch.stack([term.sum(dim=1 - axis) for term in (x * x, d * d, products)]).double())
    sizes, errors, lean = torch.stack(pieces).sum(dim=0) if axis else torch.cat(pieces, dim=1)
    length = matrix.shape[1] if axis == 0 else sum(map(len, runs))
    factors = 1 + lean / sizes
    left = (errors - lean.square() / sizes).clamp(min=0)
    noise = left / (sizes * factors.square())
    # Five standard errors, and what rounding takes from a line's size.
    doubt = 5 * (noise / max(length - 1, 1)).sqrt() + 2 * noise
    doubt = torch.where(factors > 0, doubt, torch.inf).nan_to_num(torch.inf, torch.inf)
    gain = (errors - left * length / max(length - 1, 1)).nansum() / errors.sum()
    return Fit(factors.float(), doubt.float(), float(gain.nan_to_num(0)))
