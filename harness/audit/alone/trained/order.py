"""Whether a weight's columns are in their order, going by the norm that was trained before it."""

from collections.abc import Iterator

import torch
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
    own = _sizes_of_codes(sample)
    declared = correlation(_among_neighbours(own), gains)
    if not gains.any() or abs(declared) > _FITTING:
        return None
    others = ((correlation(_among_neighbours(sizes), gains), flaw) for sizes, flaw in _other_columns(sample, own))
    best, flaw = max(others, key=lambda each: abs(each[0]))
    if abs(best) < max(_FITTING, _CLEARLY * abs(declared)) or significance(best, len(gains) * 7 // 8) < BEYOND_CHANCE:
        return None
    proof = f"the sizes of its columns follow the norm before it by a correlation of {declared:.2f}, and {best:.2f}"
    return Flaw(flaw.id, f"{sample.weight.subject} {flaw.text}: {proof} once that is undone")


def _other_columns(sample: RowSample, sizes: Tensor) -> Iterator[tuple[Tensor, Flaw]]:
    for other, flaw in sample.misread(*OF_ORDER):
        yield _sizes_of_codes(other), flaw
    for shift in (-2, -1, 1, 2):
        text = f"codes lie {abs(shift)} to the {'right' if shift < 0 else 'left'} of their columns"
        yield sizes.roll(shift), Flaw("shifted-codes", text)


def _sizes_of_codes(sample: RowSample) -> Tensor:
    """By column. With scales counted in, a misreading could measure the same columns anew, and fit better."""
    weight = sample.weight
    sizes = weight.format.recipe.element.decode(sample.part.output.codes).nan_to_num(0, 0, 0).square().sum(dim=0)
    return sizes[weight.by_groups(torch.arange(len(sizes))).argsort()] if weight.groups else sizes


def _among_neighbours(values: Tensor) -> Tensor:
    """Their ranks, without what neighbours share, as those of one head or one block do."""
    runs = ranks(values)[: len(values) // _NEIGHBOURS * _NEIGHBOURS].view(-1, _NEIGHBOURS)
    return (runs - runs.mean(dim=1, keepdim=True)).flatten()
