"""What one of a checkpoint's matrices should hold: rows of the original's, with the changes that others cancel."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ....reports.model import Closeness
from ..files.names import last_word
from ..files.tensors import StoredMatrix, runs_of
from ..weight import Matrix
from .changes import Change, Scale, Turn

ROUNDINGS = 2**-6
"""Producers change a weight in several steps, and round it, or the norm before it, to bf16 after each."""
_PIECE = 2**21

Band = tuple[StoredMatrix, range]


@dataclass(frozen=True, eq=False)
class OriginalRows:
    bands: tuple[Band, ...]
    dtype: torch.dtype
    """That in which the producer had it."""
    transposed: bool = False
    """Whether the checkpoint's rows are the columns of the bands."""
    row_order: Tensor | None = None
    column_order: Tensor | None = None
    """For each of the checkpoint's rows or columns, the original's, where a converter has to reorder them."""
    row_changes: tuple[Change, ...] = ()
    column_changes: tuple[Change, ...] = ()
    centered: bool = False
    """Whether each row has lost its mean, as SpinQuant's embedding has."""
    idle: Tensor | None = None
    """The columns whose input is always zero, which may hold anything."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = sum(len(band) for _, band in self.bands), self.bands[0][0].columns
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def device(self) -> str:
        return self.bands[0][0].stored.device

    @property
    def changes(self) -> tuple[Change, ...]:
        return (*self.column_changes, *self.row_changes)

    @property
    def is_rotated(self) -> bool:
        return any(isinstance(change, Turn) for change in self.changes)

    @property
    def is_exact(self) -> bool:
        """Whether it gives the very bits that the producer rounded."""
        return not any(isinstance(change, Scale | Turn) for change in self.changes)

    @property
    def closeness(self) -> Closeness:
        """That of a matrix which fits it, where it is not exact."""
        return Closeness.ROTATED if self.is_rotated else Closeness.SMOOTHED

    @property
    def changes_in_words(self) -> str:
        """Such as `rotated by R1, and scaled to match input_layernorm`."""
        words = []
        for verb, kind in (("rotated by", Turn), ("scaled to match", Scale)):
            if origins := dict.fromkeys(last_word(each.origin) for each in self.changes if isinstance(each, kind)):
                words.append(f"{verb} {' and '.join(origins)}")
        return ", and ".join(words)

    @property
    def unchanged(self) -> "OriginalRows":
        return OriginalRows(self.bands, self.dtype, self.transposed, self.row_order, self.column_order)

    def expected_of(self, matrix: Matrix, rows: range) -> Tensor:
        values = self.read(rows)
        return values if self.idle is None else torch.where(self.idle, matrix.values(rows), values.float())

    def read(self, rows: range) -> Tensor:
        if not self.changes:
            return self._as_stored(rows)
        block = math.lcm(*(change.block for change in self.row_changes))
        if block == 1:
            return self._with_rows_changed(self._with_columns_changed(rows), rows)
        start = rows.start // block * block
        blocks = _whole_blocks(self, range(start, -(-rows.stop // block) * block))
        return blocks[rows.start - start : rows.stop - start].float()

    def uncertainty(self, expected: Tensor, rows: range) -> Tensor:
        """How far each element may lie from the one that the producer had, where it is not exact."""
        share = expected.new_tensor(ROUNDINGS, dtype=torch.float32)
        for change in self.column_changes:
            share = share + change.uncertainty if isinstance(change, Scale) else share
        for change in self.row_changes:
            if isinstance(change, Scale):
                by_row = torch.as_tensor(change.uncertainty, device=share.device).expand(self.shape[0])
                share = share + by_row[rows.start : rows.stop, None]
        sizes = expected.abs()
        if not self.is_rotated:
            return sizes * share
        # A rotation spreads the roundings before it over its whole block.
        usual = sizes.square().mean(dim=1, keepdim=True).sqrt().maximum(sizes.square().mean(dim=0).sqrt())
        return sizes * share + usual * ROUNDINGS / 2

    def _as_stored(self, rows: range) -> Tensor:
        """In the checkpoint's order."""
        if self.row_order is None:
            values = self._in_its_own_order(rows)
        else:
            wanted = self.row_order[rows.start : rows.stop]
            first = int(wanted.min())
            values = self._in_its_own_order(range(first, int(wanted.max()) + 1))[wanted - first]
        return values if self.column_order is None else values[:, self.column_order]

    def _in_its_own_order(self, rows: range) -> Tensor:
        if self.transposed:
            pieces = [matrix.T.read(rows)[:, band.start : band.stop : band.step] for matrix, band in self.bands]
            return torch.cat(pieces, dim=1).to(self.dtype)
        pieces = []
        first = 0
        for matrix, band in self.bands:
            if wanted := band[max(rows.start - first, 0) : max(rows.stop - first, 0)]:
                pieces.append(matrix.read(wanted))
            first += len(band)
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).to(self.dtype)

    def _with_columns_changed(self, rows: range) -> Tensor:
        values = self._as_stored(rows).float()
        if self.centered:
            values = values - values.mean(dim=1, keepdim=True)
        for change in self.column_changes:
            values = change.apply(values, range(values.shape[1]))
        return values

    def _with_rows_changed(self, values: Tensor, rows: range) -> Tensor:
        for change in self.row_changes:
            values = change.apply(values.T.contiguous(), rows).T
        return values.contiguous()


@lru_cache(maxsize=1)
def _whole_blocks(source: OriginalRows, rows: range) -> Tensor:
    """A block may be as high as the weight. So a large one is held in 16 bits, and is kept for the next part."""
    columns = source.shape[1]
    dtype = torch.bfloat16 if len(rows) * columns > 16 * _PIECE and source.device == "cpu" else None
    blocks = torch.empty(len(rows), columns, dtype=dtype, device=source.device)
    for run in runs_of(len(rows), max(_PIECE // columns, 1)):
        blocks[run.start : run.stop] = source._with_columns_changed(rows[run.start : run.stop])
    for run in runs_of(columns, max(_PIECE // len(rows), 1)):
        strip = blocks[:, run.start : run.stop]
        strip.copy_(source._with_rows_changed(strip.float(), rows))
    return blocks
