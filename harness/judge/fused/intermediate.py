"""Finds values within a transform's bounds from which a quantizer could have made an output.

The judge then takes those values as it would a plain input. So a fused kernel passes only if some intermediate that
float32 can give explains its output, and every rule and allowance holds for it unchanged.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ....backends.spec import Quantized, Task
from ....backends.spec.intermediate import Intermediate
from ..codes import code_faults
from ..evidence import Evidence, implied_amax
from ..narrow import rounded, sixteen_bit
from ..rules import rounding_ends
from ..schemes import rules_for
from .intervals import Interval, bounds


def with_intermediate(task: Task, output: Quantized, placement: str, within: Interval | None = None) -> Task:
    """Each value is as near to what its code stands for as the bounds allow, unless the scale then needs another."""
    within = within or bounds(task, placement)
    extremes, leeway = _extremes(task, output, within)
    low, high = within
    if leeway is not None:
        low, high = low - low.abs() * leeway, high + high.abs() * leeway
    uncertainty = (high - low).nan_to_num(0)
    both = torch.stack((low, high))
    centre = low.where(uncertainty == 0, low + uncertainty / 2)
    middle = replace(task, intermediate=Intermediate(centre, placement, both, extremes))
    if not uncertainty.any():
        return middle

    evidence = Evidence.of(middle, output)
    values = evidence.blocks.x.clone()
    ends = Interval(task.split(low), task.split(high))
    open_blocks = task.grid.split(uncertainty).any(dim=1).nonzero()[:, 0]
    for part in evidence[open_blocks].chunks():
        rows = open_blocks[part]
        values[rows] = _within(evidence[rows], Interval(ends.low[rows], ends.high[rows]))
    return replace(task, intermediate=Intermediate(task.grid.join(values), placement, both, extremes))


def _within(evidence: Evidence, ends: Interval) -> Tensor:
    rules = rules_for(evidence.recipe)
    wanted = evidence.results.float()
    if evidence.values is not None:
        # A value that was rounded to 16 bits says less than the bounds do, unless they are 16-bit values too.
        is_an_end = (wanted == ends.low) | (wanted == ends.high)
        is_another = evidence.blocks.x.to(evidence.values.dtype) != evidence.values
        wanted = wanted.where(is_an_end | is_another, evidence.blocks.x)
    values = wanted.where(wanted.isfinite(), evidence.blocks.x).clamp(ends.low, ends.high)
    values = values.where(ends.low != ends.high, ends.low)  # This keeps the sign of a zero.
    if evidence.values is not None or evidence.recipe.per_tensor or evidence.recipe.has_given_block_scales:
        return values

    def holding(x: Tensor, rows: Tensor) -> Evidence:
        part = evidence[rows]
        return replace(part, blocks=replace(part.blocks, x=x))

    def misfits(part: Evidence) -> Tensor:
        return rules.scale_faults(part, part.block_amax)[:, 0] > 0

    rows = torch.arange(len(values), device=values.device)
    rows = rows[misfits(holding(values, rows))]
    if not len(rows):
        return values
    nearest = values[rows]
    low, high = ends.low[rows], ends.high[rows]
    least, greatest = (end.float() for end in rounding_to_its_code(evidence[rows]))
    left = torch.ones_like(rows, dtype=torch.bool)
    for bottom, top in _block_ends(holding(nearest, rows), Interval(low, high)):
        moved = torch.where(nearest >= (bottom + top) / 2, top, bottom).clamp(least, greatest).clamp(low, high)
        moved = moved.where((code_faults(holding(moved, rows), rules) == 0) & (low != high), nearest)
        mended = left & ~misfits(holding(moved, rows))
        values[rows[mended]] = moved[mended]
        left &= ~mended
        if not left.any():
            break
    return values


def rounding_to_its_code(evidence: Evidence) -> Interval:
    """The values that may get each element's code, under the stored scale."""
    ends = rounding_ends(evidence.recipe, evidence.codes)
    shift = 0 if evidence.zero_points is None else evidence.zero_points[:, None]
    low, high = ((end - shift) * evidence.units for end in ends)
    return Interval(low.where(low < high, -torch.inf), high.where(low < high, torch.inf))


def _block_ends(evidence: Evidence, ends: Interval) -> Iterator[tuple[Tensor, Tensor]]:
    """Least and greatest values for each block, one pair of which gives its scale if any pair can."""
    implied = (evidence.units * evidence.recipe.target).float()
    if evidence.recipe.has_zero_points:
        least = Interval(*(end.amin(dim=1, keepdim=True) for end in ends))
        greatest = Interval(*(end.amax(dim=1, keepdim=True) for end in ends))
        yield from (_spanning(implied, least, greatest, with_zero) for with_zero in (True, False))
        yield from ((bottom, top) for bottom in least for top in greatest)
        return
    nearest = evidence.block_amax.float()
    for amax in (implied, nearest * (1 + 2.0**-6), nearest * (1 - 2.0**-6), ends.magnitudes.high.amax(1, keepdim=True)):
        yield -amax, amax


def _spanning(width: Tensor, least: Interval, greatest: Interval, with_zero: bool) -> tuple[Tensor, Tensor]:
    """The ends of a range that is as near to `width` as their bounds allow."""

    def span(bottom: Tensor, top: Tensor) -> Tensor:
        return top.clamp(min=0) - bottom.clamp(max=0) if with_zero else top - bottom

    narrowest, widest = span(least.high, greatest.low), span(least.low, greatest.high)
    share = ((width - narrowest) / (widest - narrowest)).nan_to_num(0).clamp(0, 1)
    return least.high.lerp(least.low, share), greatest.low.lerp(greatest.high, share)


def _extremes(task: Task, output: Quantized, within: Interval) -> tuple[Tensor | None, Tensor | None]:
    """Those of the tensor, or of each row or expert, that its stored scale asks for.

    Where that is not exposed, it also gives the share by which the kernel's own may differ, and its codes with it.
    """
    recipe = task.recipe
    if not recipe.has_amax or not task.x.numel():
        return None, None

    def extremes_of(values: Tensor) -> tuple[Tensor, Tensor]:
        return replace(task, intermediate=Intermediate(values, "")).extremes

    if recipe.has_zero_points:
        least, greatest = (Interval(*ends) for ends in zip(*map(extremes_of, within), strict=True))
        width = output.scales.flatten() * recipe.target
        has_zero = (width - (greatest.low - least.high)).abs() > (width - within.magnitudes.high.max()).abs()
        ranges = [torch.stack(_spanning(width, least, greatest, with_zero)) for with_zero in (True, False)]
        return ranges[0].where(has_zero, ranges[1]), None

    least, greatest = (extremes_of(end)[1] for end in within.magnitudes)
    stored = _stored_amax(task, output)
    if stored is None:
        amax = (least + greatest) / 2
        return torch.stack((-amax, amax)), ((greatest - least) / amax).nan_to_num(0).max().clamp(max=2.0**-7)
    for dtype in sixteen_bit(task.x.dtype) if recipe.two_level else ():
        # The amax may come from a pass of its own, which rounds where the fused one does not.
        for end in (least, greatest):
            narrow = rounded(end.double(), dtype).float()
            least, greatest = (each.where(stored != narrow, narrow) for each in (least, greatest))
    amax = stored.where(stored.isfinite(), least).clamp(least, greatest)
    return torch.stack((-amax, amax)), None


def _stored_amax(task: Task, output: Quantized) -> Tensor | None:
    recipe = task.recipe
    if output.amax is not None:
        return output.amax.flatten()
    if recipe.two_level:
        implied = implied_amax(recipe, output.tensor_scale, output.global_scale)
        return None if implied is None else implied.flatten().float()
    if output.values is not None:  # Its scales are only inferred.
        return None
    return output.scales.flatten() * (recipe.target * (0.75 if recipe.pow2 else 1))


def elements_with_a_choice(task: Task, output: Quantized) -> int:
    """For how many elements the transform's bounds hold a rounding boundary, so that two codes would have passed."""
    if task.intermediate is None or task.intermediate.bounds is None:
        return 0
    evidence = Evidence.of(task, output)
    within = [task.grid.split(end) for end in task.intermediate.bounds]
    count = 0
    for rows in evidence.chunks():
        least, greatest = (end[rows] for end in within)
        low, high = rounding_to_its_code(evidence[rows])
        count += int((((least < low) & (low < greatest)) | ((least < high) & (high < greatest))).sum())
    return count
