"""Runs of zero bytes, which a download or a save that failed leaves in a file of the right size."""

import math
from collections.abc import Iterator

import numpy as np

from ..files.names import last_word
from ..files.tensors import Stored

_HOLE = 4096
"""Bytes. A file system loses no less."""
_PIECE = 2**22


def hole_in(stored: Stored) -> str | None:
    """In words, a run of zero bytes that starts or ends within a row. No model's own zeros do so."""
    row = stored.size // math.prod(stored.shape[:-1]) if len(stored.shape) > 1 else 0
    long_runs = (run for run in runs_of_zeros(stored) if len(run) >= 2 * row)
    for run in long_runs if row >= 32 else ():
        if _breaks_a_row(stored, run.start, row, -1) or _breaks_a_row(stored, run.stop, row, 1):
            return in_words(stored, run)
    return None


def hole_across_outputs(stored: Stored) -> str | None:
    """For codes that are counted up from the lowest, where a stored row has a word for each output.

    Such a row is longer than many a hole. Outputs that are zero are so in every row, and a hole is not.
    """
    row = stored.size // math.prod(stored.shape[:-1])
    for run in runs_of_zeros(stored):
        starts = (run.start + step * row * -(-len(run) // row) for step in (-1, 1))
        beside = (stored.read_bytes(start, _HOLE) for start in starts if 0 <= start <= stored.size - _HOLE)
        if any((piece != 0).float().mean() > 0.4 for piece in beside):
            return in_words(stored, run)
    return None


def _breaks_a_row(stored: Stored, edge: int, row: int, outwards: int) -> bool:
    """Whether the run takes a piece of a row that is filled otherwise, and that piece is filled in the next row too."""
    start, column = divmod(edge, row)
    inside, outside = (slice(column, row), slice(column)) if outwards < 0 else (slice(column), slice(column, row))
    if not 16 <= column <= row - 16 or not 0 <= start + outwards < stored.size // row:
        return False
    own, next_row = (stored.read_bytes(each * row, row) for each in (start, start + outwards))
    return all((piece != 0).float().mean() > 0.4 for piece in (own[outside], next_row[inside]))


def in_words(stored: Stored, run: range) -> str:
    place = f"from byte {stored.start + run.start:,} of {stored.path.name}"
    return f"{len(run):,} bytes of {last_word(stored.name)} are zero, {place}, as if the file was not written whole"


def runs_of_zeros(stored: Stored) -> Iterator[range]:
    last = -1  # The last byte so far that is not zero.
    for start in range(0, stored.size, _PIECE):
        filled = np.flatnonzero(stored.read_bytes(start, min(_PIECE, stored.size - start)).numpy()) + start
        edges = np.concatenate(([last], filled))
        yield from (range(edges[gap] + 1, edges[gap + 1]) for gap in np.flatnonzero(np.diff(edges) > _HOLE))
        last = int(edges[-1])
    if stored.size - last > _HOLE:
        yield range(last + 1, stored.size)


def may_have_a_hole(data: np.ndarray) -> bool:
    """Whether some stretch of half a hole's length is zero, in contiguous data of any dtype."""
    flat = data.reshape(-1).view(np.uint8)
    stretches = flat[: len(flat) // (_HOLE // 2) * (_HOLE // 2)].reshape(-1, _HOLE // 2)
    return not flat[: _HOLE // 2].any() or not stretches[stretches[:, :16].max(axis=1) == 0].any(axis=1).all()
