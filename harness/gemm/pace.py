"""Which cases a default run leaves out for a slow GEMM, such as one in Triton's interpreter."""

import math
from collections import Counter

_SECONDS_FOR_A_CALL = 1.5
_SECONDS_IN_ALL = 60.0
_TILE = 64

Shape = tuple[int, int, int]


class GemmPace:
    """Time is reckoned at the best speed that it has shown, so that no compilation or busy machine costs it a case.

    Speeds are kept by the rows of a tile that a call fills, since a kernel for decoding pays for each of them.
    """

    def __init__(self) -> None:
        self._seconds_a_term: dict[int, float] = {}
        self._terms_done: Counter[int] = Counter()

    def record(self, shape: Shape, seconds: float) -> None:
        rows, terms = _work_of(shape)
        self._terms_done[rows] += terms
        self._seconds_a_term[rows] = min(seconds / terms, self._seconds_a_term.get(rows, math.inf))

    def has_time_for(self, shape: Shape) -> bool:
        spent = sum(self._seconds_for(rows, terms) for rows, terms in self._terms_done.items())
        return self._seconds_for(*_work_of(shape)) < _SECONDS_FOR_A_CALL and spent < _SECONDS_IN_ALL

    def _seconds_for(self, rows: int, terms: int) -> float:
        return terms * min((rate for filled, rate in self._seconds_a_term.items() if filled >= rows), default=0.0)


def _work_of(shape: Shape) -> tuple[int, int]:
    """The rows of a tile that it fills, and about as many terms as a tiled kernel computes."""
    return min(shape[0], _TILE), math.prod(max(length, _TILE) for length in shape)
