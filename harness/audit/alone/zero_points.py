"""What a weight's zero points or offsets show without the original."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....backends.native.storage import half_range
from ..flaws import Flaw
from ..weight import Weight
from .holes import may_have_a_hole

_FEWEST_BLOCKS = 64
"""Of so many, some hold values of both signs."""
_FEWEST_IN_A_HOLE = 1024
_ORDINARY_SCALES = 16
_OUTWARDS = 0.05
"""The share of blocks that may lead away from zero, as the tiniest do once their scales have been trained."""
_CONFUSIONS = {
    (-1, 1): "as it is, as in gptq_v2, and the config makes loaders add 1",
    (0, -1): "less 1, as in GPTQ's first format, and the config makes loaders take it as it is",
}
"""By the storage's offset, and by how far the zero points are off."""


def flaws_in_zero_points(weight: Weight, rows: range, scales: Tensor, offsets: Tensor | None) -> Iterator[Flaw]:
    """For some rows, with their scales and offsets."""
    if offsets is not None:
        yield from _of_offsets(weight, rows, scales, offsets)
    stored = weight.stored_zero_points(rows)
    if stored is None or weight.format.zero_points is None:
        return
    role = weight.format.zero_points.role
    if not weight.format.recipe.has_zero_points:
        yield from _of_symmetric(weight, rows, stored, scales.shape, role)
    elif _is_smeared(weight, stored):
        text = f"{role} has underflowed: 1 was taken from a zero point of 0, which set the bits above it in its word"
        yield Flaw("stored-zero-point", f"{text}; quantize with sym=True, or save as gptq_v2")
    elif weight.storage.unsigned and not stored.any() and _under_ordinary_scales(scales).sum() >= _FEWEST_BLOCKS:
        yield _zeroed(role)


def _of_symmetric(weight: Weight, rows: range, stored: Tensor, shape: torch.Size, role: str) -> Iterator[Flaw]:
    """Some kernels apply the stored zero points, and others the middle code."""
    points = weight.storage.read_zero_points(stored.flatten(), shape, weight.frame(rows))
    if points is None or not points.any():
        return
    first = int(points[points != 0][0])
    middle = half_range(weight.format.recipe) * weight.storage.unsigned
    text = f"the config says that it is symmetric, and {role} stands for {middle + first}, and not for {middle}"
    if (points == first).all() and (conventions := _CONFUSIONS.get((weight.storage.zero_point_offset, first))):
        text += f": it is stored {conventions}"
    part = weight.part(rows)
    yield part.showing(Flaw("stored-zero-point", text), part.task.per_block(points)[:, None] != 0)


def _is_smeared(weight: Weight, words: Tensor) -> bool:
    """Once 1 is taken from each, no zero point has all its bits set. AutoGPTQ's underflow sets those up to the top."""
    if weight.storage.zero_point_offset != -1 or weight.storage.zero_points_borrow:
        return False
    return bool((words >> (32 - 2 * weight.format.recipe.element.bits) == -1).any())


def _of_offsets(weight: Weight, rows: range, scales: Tensor, offsets: Tensor) -> Iterator[Flaw]:
    """An offset for the lowest code is one end of its block, and the scale leads from there towards zero."""
    format = weight.format
    if not format.storage.unsigned or format.offsets is None:
        return
    fewest = _FEWEST_IN_A_HOLE if offsets.any() else _FEWEST_BLOCKS
    if may_have_a_hole(offsets.numpy()) and ((offsets == 0) & _under_ordinary_scales(scales)).sum() >= fewest:
        yield _zeroed(format.offsets.role)
    elif (marks := (scales < 0) & (offsets < scales)).float().mean() > _OUTWARDS:
        text = f"{format.scales.role} is negative where {format.offsets.role} is too, so the two do not belong together"
        yield weight.part(rows).showing(Flaw("negative-scale", text), marks.view(-1, 1))


def _under_ordinary_scales(scales: Tensor) -> Tensor:
    """A block of zeros has a floor for its scale, which is far below the others or the same as all."""
    sizes = scales.abs()
    return (sizes > sizes.mean() / _ORDINARY_SCALES) & (sizes > sizes.min())


def _zeroed(role: str) -> Flaw:
    return Flaw("zeroed-codes", f"{role} is zero over many blocks, as in a file that was not written to its end")
