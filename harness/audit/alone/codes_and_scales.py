"""What a weight's codes and scales show without the original.

Maxima over the raw bytes clear nearly every part. Only one that they do not clear is decoded.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....backends.spec.formats import E4M3, Integers
from ....reports.model import Verdict
from ..files.folder import StoredModule
from ..files.tensors import Stored, StoredMatrix, runs_of
from ..flaws import Flaw, gathered
from ..weight import Slice, Weight
from .holes import hole_across_outputs, hole_in, may_have_a_hole
from .zero_points import flaws_in_zero_points

_PART = 2**23
_PLAUSIBLE = (1e-12, 1e4)
_ORDINARY_SCALES = 16
"""A block of zeros gets a scale of 0 or 1, or a floor, which is further than this factor from its neighbours'."""
_LARGEST_FLOOR = 2e-7
_NEXT_TO_NOTHING = 1e-6
"""In fp16 such a scale has a few bits left, and those beside it may have none."""
_FEWEST_COLUMNS = 4


@dataclass(frozen=True)
class Values:
    flaws: list[Flaw]
    peak: float
    """The largest finite block scale."""
    suspect: list[Stored]
    """The tensors that have long runs of zeros."""


def read_values(weight: Weight) -> Values:
    flaws: list[Flaw] = []
    peak = 0.0
    points = weight.zero_points if weight.storage.unsigned else None
    # A part is a narrow strip of these, which a hole crosses.
    turned = [each for each in (weight.codes, weight.scales, points) if each and each.transposed]
    turned += [weight.codes] if weight.storage.transposed_codes else []
    suspect = [matrix.stored for matrix in turned if _may_have_a_hole_as_stored(matrix)]
    for rows in weight.runs(_PART):
        block_scales = weight.block_scales(rows)
        least, greatest = _range_of(weight, block_scales)
        codes = weight.code_bytes(rows).numpy()
        offsets = weight.stored_offsets(rows) if weight.offsets else None
        for matrix, data in ((weight.codes, codes), (weight.scales, block_scales.numpy())):
            if matrix not in turned and matrix.stored not in suspect and may_have_a_hole(data):
                suspect.append(matrix.stored)
        zeroed = _zeroed_lines(weight, codes, len(rows))
        if _has_odd_bytes(weight, codes) or zeroed is not None or not 0 < least <= greatest < math.inf:
            part = weight.part(rows)
            scales = _scale_values(part)
            flaws += _flaws_in(part, scales, zeroed)
            greatest = float(scales.nan_to_num(0, 0, 0).abs().max())
        flaws += flaws_in_zero_points(weight, rows, block_scales, offsets)
        if offsets is not None:
            greatest = max(greatest, float(offsets.nan_to_num(0, 0, 0).abs().max()) / weight.format.recipe.target)
        peak = max(peak, greatest)
    return Values(gathered(flaws), peak, suspect)


def _may_have_a_hole_as_stored(matrix: StoredMatrix) -> bool:
    stored, size = matrix.stored, matrix.size
    pieces = (stored.read_bytes(matrix.index * size + run.start, len(run)) for run in runs_of(size, _PART))
    return any(may_have_a_hole(piece.numpy()) for piece in pieces)


def _has_odd_bytes(weight: Weight, codes: np.ndarray) -> bool:
    """Whether some are NaN, or no code at all."""
    element = weight.format.recipe.element
    if element is E4M3:
        return codes.max() == 255 or codes.view(np.int8).max() == 127
    if isinstance(element, Integers) and element.bits < 8 and not weight.storage.packing:
        return codes.view(np.int8).min() < element.levels[0] or codes.view(np.int8).max() > element.largest
    return False


def _zeroed_lines(weight: Weight, codes: np.ndarray, height: int) -> Tensor | None:
    """Marks for the rows whose bytes are all zero, or for such columns where those lie together in the file."""
    columns = weight.shape[1]
    if weight.storage.transposed_codes:
        is_zero = codes.max(axis=1) == 0
    elif weight.format.transposed_codes:
        by_byte = codes.max(axis=0) == 0
        is_zero = by_byte[np.arange(columns) * len(by_byte) // columns]
    else:
        is_zero = codes.max(axis=1) == 0
        rows = torch.from_numpy(is_zero).repeat_interleave(-(-height // len(is_zero)))[:height]
        return rows[:, None] if is_zero.any() else None
    # One column may hold the extreme of its group in every row, and so have the lowest code throughout.
    runs = np.logical_and.reduceat(is_zero, np.arange(0, columns, _FEWEST_COLUMNS))
    return weight.by_groups(torch.from_numpy(runs.repeat(_FEWEST_COLUMNS)[:columns]))[None] if runs.any() else None


def flaws_in_values(module: StoredModule, weights: Sequence[Weight], values: Sequence[Values]) -> Iterator[Flaw]:
    for weight, own in zip(weights, values, strict=True):
        yield from own.flaws
        yield from _implausible(module, weight, own.peak)
    # The weights of a stack share their tensors, which are searched once.
    for stored in dict.fromkeys(stored for each in values for stored in each.suspect):
        format = weights[0].format
        has_outputs_in_a_row = format.transposed_codes and format.storage.unsigned and stored == weights[0].codes.stored
        if hole := (hole_across_outputs if has_outputs_in_a_row else hole_in)(stored):
            yield Flaw("zeroed-codes", hole)


def _range_of(weight: Weight, scales: Tensor) -> tuple[float, float]:
    """Among bytes, those of NaN and of negative values are the highest."""
    stored = scales.numpy()
    scale_format = weight.format.recipe.scale_format
    if scale_format:
        return scale_format.values[stored.min()], scale_format.values[stored.max()]
    stored = np.abs(stored) if weight.format.signed_scales else stored
    return float(stored.min()), float(stored.max())


def _scale_values(part: Slice) -> Tensor:
    """A column with one for each block."""
    scales = part.task.per_block(part.output.scales)[:, None]
    scale_format = part.task.recipe.scale_format
    return scale_format.decode(scales) if scale_format else scales


def _flaws_in(part: Slice, scales: Tensor, zeroed: Tensor | None) -> Iterator[Flaw]:
    recipe = part.task.recipe
    role = part.weight.format.scales.role
    values = recipe.element.decode(part.task.split(part.output.codes.view(torch.uint8), recipe.element.zero_code))
    if part.output.zero_points is not None:
        values -= part.task.per_block(part.output.zero_points)[:, None]

    if (marks := ~scales.isfinite()).any():
        yield part.showing(Flaw("non-finite-scale", f"{role} holds NaN or Inf"), marks)
    if (marks := values.isnan()).any():
        odd = f"bytes that are no {recipe.element.name}" if recipe.scheme == "integer" else "NaN"
        yield part.showing(Flaw("non-finite-weight", f"its codes hold {odd}"), marks)
    # Some integer quantizers give a scale the sign of its block's extreme, which uses the lowest code.
    slack = part.weight.scale_slack(part.rows)  # Nesting may leave the scale of a tiny block just below zero.
    marks = (scales < (0 if slack is None else -slack[:, None])) & scales.isfinite()
    is_by_sign = part.weight.format.signed_scales or (recipe.scheme == "integer" and 0.2 < marks.float().mean() < 0.8)
    if marks.any() and not is_by_sign:
        yield part.showing(Flaw("negative-scale", f"{role} holds negative values"), marks)
    if (marks := (scales == 0) & (values != 0)).any():
        is_rounding = _may_have_underflowed(part, marks.any(dim=1))
        text = f"{role} is zero under codes that are not, so their values are lost"
        yield part.showing(Flaw("vanished-scale", text, Verdict.WARNING if is_rounding else Verdict.WRONG), marks)
    if zeroed is not None and (marks := _zeroed_blocks(part, scales, values, zeroed)).any():
        lines = "rows" if zeroed.shape[1] == 1 else "columns"
        text = f"whole {lines} of its codes are zero bytes, as in a file that was not written to its end"
        yield part.showing(Flaw("zeroed-codes", text), marks)


def _may_have_underflowed(part: Slice, vanished: Tensor) -> bool:
    """A tiny block's scale may round to zero after its codes were made: in E4M3, or in fp16 in a row that is dead."""
    if vanished.float().mean() > 0.5:
        return False
    if part.task.recipe.scale_format:
        return True
    scales = part.output.scales
    if part.weight.scale_dtype != torch.float16 or scales.ndim < 2 or scales.shape[1] == 1:
        return False
    return bool(scales[vanished.view_as(scales).any(dim=1)].abs().max() < _NEXT_TO_NOTHING)


def _zeroed_blocks(part: Slice, scales: Tensor, values: Tensor, zeroed_lines: Tensor) -> Tensor:
    """Zero bytes are sound where their scales say so, or where they have none of their own."""
    scales = scales.abs()
    marks = part.task.split(zeroed_lines.expand(part.output.codes.shape).contiguous(), True)
    zeroed = marks.all(dim=1, keepdim=True)
    # A floor can lie near ordinary scales, and is the same in every block that has it.
    is_a_floor = len(scales[zeroed].unique()) == 1 < int(zeroed.sum()) and not values[zeroed[:, 0]].any()
    if zeroed.all():  # A weight of zeros has scales of 0, 1 or a floor.
        sizes = scales * part.weight.tensor_scale
        has_a_floor = is_a_floor and part.task.recipe.has_zero_points
        return (sizes > _LARGEST_FLOOR) & (sizes != 1) & (scales != 1) & (not has_a_floor)
    if part.task.recipe.per_tensor:
        return torch.zeros_like(zeroed)
    usual = scales[~zeroed].median()
    is_ordinary = (scales > usual / _ORDINARY_SCALES) & (scales < usual * _ORDINARY_SCALES)
    if zeroed_lines.shape[1] > 1:  # Columns share their blocks with others, and are sound where they stand for zero.
        inside = part.task.split(torch.ones_like(part.output.codes, dtype=torch.bool))
        zeroed = zeroed | (marks & inside & (values != 0)).any(dim=1, keepdim=True)
    return zeroed & is_ordinary & (not is_a_floor)


def _implausible(module: StoredModule, weight: Weight, peak: float) -> Iterator[Flaw]:
    largest = peak * weight.format.recipe.element.largest * weight.tensor_scale
    factors = module.tensors.get("pre_quant_scale")
    smallest = float(factors.read().float().abs().min().clamp(max=1)) if factors and factors.count else 1.0
    if 0 < largest < _PLAUSIBLE[0] or _PLAUSIBLE[1] < largest * smallest < math.inf:
        text = f"its scales allow weights up to {largest:.3g}, as if a scale were inverted or damaged"
        yield Flaw("implausible-scale", text, Verdict.WRONG if largest > 1 else Verdict.WARNING)
