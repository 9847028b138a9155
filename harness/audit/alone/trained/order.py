"""Whether a weight's columns are in their order, going by the norm that was trained before it."""

from collections.abc import Iterator

from torch import Tensor

from ...flaws import Flaw
from .sample import RowSample
from .statistics import BEYOND_CHANCE, correlation, ranks, significance

OF_ORDER = ("nibble-order", "transposed-codes")
_NEIGHBOURS = 8
_FITTING = 0.25
_CLEARLY = 2.5


def misordered_columns(sample: RowSample, gain: Tensor) -> Flaw | None:
    """The sizes of columns follow the gains of the norm before them, upwards or downwards."""
    gains = _among_neighbours(gain.abs())
    declared = correlation(_among_neighbours(sample.column_sizes), gains)
    if not gains.any() or _CLEARLY * abs(declared) > 1:
        return None
    others = ((correlation(_among_neighbours(sizes), gains), flaw) for sizes, flaw in _other_columns(sample))
    best, flaw = max(others, key=lambda each: abs(each[0]))
    if abs(best) < max(_FITTING, _CLEARLY * abs(declared)) or significance(best, len(gains) * 7 // 8) < BEYOND_CHANCE:
        return None
    proof = f"the sizes of its columns follow the norm before it by a correlation of {declared:.2f}, and {best:.2f}"
    return Flaw(flaw.id, f"{sample.weight.subject} {flaw.text}: {proof} once that is undone")


def _other_columns(sample: RowSample) -> Iterator[tuple[Tensor, Flaw]]:
    """A misreading that keeps each code in its column would only measure the same columns in another way."""
    sums = sample.part.output.codes.sum(dim=0)
    for other, flaw in sample.misread(*OF_ORDER):
        if not other.part.output.codes.sum(dim=0).equal(sums):
            yield other.column_sizes, flaw
    for shift in (-2, -1, 1, 2):
        text = f"codes lie {abs(shift)} to the {'right' if shift < 0 else 'left'} of their columns"
        yield sample.column_sizes.roll(shift), Flaw("shifted-codes", text)


def _among_neighbours(values: Tensor) -> Tensor:
    """Their ranks, without what neighbours share, as those of one head or one block do."""
    runs = ranks(values)[: len(values) // _NEIGHBOURS * _NEIGHBOURS].view(-1, _NEIGHBOURS)
    return (runs - runs.mean(dim=1, keepdim=True)).flatten()
