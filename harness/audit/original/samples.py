"""A first look at how well a matrix, quantized or not, fits a source."""

from ..weights import Matrix, Weight
from .pairs import CLOSE, Pair, relative, squares
from .source import Source

SAMPLE = 2**16


def misfit_of(matrix: Matrix, source: Source, rows: range | None = None) -> float:
    """The error in some rows, over the largest that a sound producer leaves."""
    rows = rows or next(matrix.runs(SAMPLE))
    if isinstance(matrix, Weight):
        pair = Pair(matrix, source)
        part = pair.part(rows)
        return relative(squares(part.decoded - part.task.x), CLOSE**2 * float(pair.ideal(part).sum()))
    expected = source.expected_of(matrix, rows).float()
    return relative(squares(matrix.values(rows) - expected), squares(source.doubt(expected, rows)))
