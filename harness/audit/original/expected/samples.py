"""A first look at how well a matrix, quantized or not, fits what it should hold."""

from ...weight import Matrix, Weight
from ..match import CLOSE, Match, relative, squares
from ..rows import OriginalRows

SAMPLE = 2**16


def misfit_of(matrix: Matrix, source: OriginalRows, rows: range | None = None) -> float:
    """The error in some rows, over the largest that a sound producer leaves."""
    rows = rows or next(matrix.runs(SAMPLE))
    if isinstance(matrix, Weight):
        match = Match(matrix, source)
        part = match.part(rows)
        return relative(squares(part.decoded - part.task.x), CLOSE**2 * float(match.ideal(part).sum()))
    expected = source.expected_of(matrix, rows).float()
    return relative(squares(matrix.values(rows) - expected), squares(source.uncertainty(expected, rows)))
