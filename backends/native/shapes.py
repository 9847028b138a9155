"""Whether a stored tensor has the shape that is expected of it, and the error if it has not."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class FormError(TypeError):
    """An output has the wrong keys, dtype or shape. The message says what was expected."""

    returned: Any = None
    """What could not be read, from which the options that would read it can be found."""


def wrong_shape(name: str, expected: Sequence[int], stored: Tensor) -> FormError:
    return FormError(f"{name} must have shape {tuple(expected)}, not {tuple(stored.shape)}")


def shaped(stored: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`reshape`, without the cost of a view where nothing changes."""
    return stored if stored.shape == shape else stored.reshape(shape)


def cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return matrix if matrix.shape == (rows, columns) else matrix[:rows, :columns]


def covers(stored: Tensor, rows: int, columns: int) -> bool:
    return stored.ndim == 2 and stored.shape[0] >= rows and stored.shape[1] >= columns


def reshapes(stored: Tensor, rows: int, columns: int, flat: bool = False) -> bool:
    """Whether `stored` can only mean this matrix: axes may be split or merged, but not exchanged."""
    exchanged = not flat and stored.shape == (columns, rows) and rows != columns and min(rows, columns) > 1
    return stored.numel() == rows * columns and not exchanged
