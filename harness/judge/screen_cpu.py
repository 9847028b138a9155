"""A first pass on the CPU, in float32. Like the GPU's, it clears the blocks that are plainly valid and accuses nobody.

Scaling an element in float32 errs by 2^-23 at most, and by nothing under a power of two. The codes' intervals are
widened by half the judge's slack, which is four times that. So what it clears the judge would pass too.
"""

from functools import cache

import torch
from torch import Tensor

from ...backends.spec.formats import E2M1, E4M3, Format
from ...backends.spec.grid import chunks
from . import allowances
from .evidence import Evidence
from .rules import intervals, is_power_of_two
from .schemes import rules_for
from .schemes.nvfp4 import TO_FOUR, TO_SIX, error_of, is_candidate, nearest

_CPU = torch.device("cpu")
_SLACK = allowances.ROUNDING.limit / 2
_EXACT = 256
"""Where the table for exact arithmetic starts."""


def can_screen(evidence: Evidence) -> bool:
    return evidence.codes.is_cpu and not evidence.recipe.stochastic and allowances.ROUNDING not in evidence.withheld


def cleared(evidence: Evidence) -> Tensor:
    rules = rules_for(evidence.recipe)
    units = evidence.units
    per_unit = units.reciprocal().float()
    exact = is_power_of_two(units) & rules.has_tie_rule
    tables = exact.int() * _EXACT
    low, high = _ends(evidence.recipe.element)
    amaxes = torch.empty_like(per_unit)
    excess = torch.empty_like(per_unit)
    for rows in chunks(len(evidence), 2 * evidence.codes.shape[1], _CPU):
        x = evidence.blocks.x[rows].float()
        torch.amax(x.abs(), dim=1, keepdim=True, out=amaxes[rows])
        scaled = x * per_unit[rows]
        if evidence.zero_points is not None:
            scaled += evidence.zero_points[rows, None]
        index = evidence.codes[rows].int().add_(tables[rows]).view(-1)
        held = scaled.clamp(low.index_select(0, index).view_as(x), high.index_select(0, index).view_as(x))
        torch.sum(held.sub_(scaled).abs_(), dim=1, keepdim=True, out=excess[rows])
        if evidence.values is not None:
            excess[rows] += _misses(evidence[rows], evidence.values[rows])

    shares_its_amax = evidence.recipe.per_tensor and evidence.recipe.has_amax
    block_amax = evidence.tensor_amax if shares_its_amax else amaxes.double()
    clear = (excess == 0) & (units >= 2.0**-126) & (units <= 2.0**126) & evidence.blocks.amax.isfinite()
    clear &= rules.scale_faults(evidence, block_amax) == 0
    if evidence.recipe.four_over_six:
        clear &= _chose_the_better(evidence, block_amax)
    return clear[:, 0]


def _misses(evidence: Evidence, values: Tensor) -> Tensor:
    """By block, how far a fake quantizer's values lie outside the roundings of what their codes stand for."""
    steps = evidence.recipe.element.decode(evidence.codes)
    if evidence.zero_points is not None:
        steps -= evidence.zero_points[:, None]
    decoded = steps.mul_(evidence.units.float())
    margin = decoded.abs().mul_(_SLACK)
    low, high = ((decoded + side).to(values.dtype) for side in (-margin, margin))
    return (values.clamp(low, high) - values).abs_().sum(dim=1, keepdim=True, dtype=torch.float32)


@cache
def _ends(format: Format) -> tuple[Tensor, Tensor]:
    """By code, its interval with slack. Then without, and an odd code's without its ends, which are ties."""
    low, high = intervals(format, _CPU)
    odd = torch.arange(256) % 2 == 1
    exact_low = torch.where(odd, low.float().nextafter(high.float()), low)
    exact_high = torch.where(odd, high.float().nextafter(low.float()), high)
    wide_low, wide_high = low - low.abs() * _SLACK, high + high.abs() * _SLACK
    return torch.cat((wide_low, exact_low)).float(), torch.cat((wide_high, exact_high)).float()


def _chose_the_better(evidence: Evidence, block_amax: Tensor) -> Tensor:
    """For four-over-six. Both errors are in units of the stored scale, so that no square overflows."""
    recipe = evidence.recipe
    tensor_scale = evidence.tensor_amax / recipe.numerator
    factor = torch.where(is_candidate(evidence, block_amax, TO_SIX), TO_FOUR, TO_SIX)
    rival = (nearest(E4M3, block_amax / 6 / tensor_scale * factor) / evidence.scale_values).float()
    per_unit = evidence.units.reciprocal().float()
    better = torch.empty_like(rival, dtype=torch.bool)
    for rows in chunks(len(evidence), 2 * evidence.codes.shape[1], _CPU):
        scaled = evidence.blocks.x[rows].float() * per_unit[rows]
        own = (E2M1.decode(evidence.codes[rows]) - scaled).abs_()
        size = scaled.abs_()
        other = _nearest_e2m1(size / rival[rows]).mul_(rival[rows]).sub_(size).abs_()
        better[rows] = error_of(recipe, own) <= error_of(recipe, other)
    return better & (block_amax <= 8 * evidence.units) & (evidence.units < 2.0**50)


def _nearest_e2m1(size: Tensor) -> Tensor:
    step = (size.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(0.5)
    return size.div_(step).round_().mul_(step).clamp_(max=6)
