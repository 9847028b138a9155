"""NVFP4: an E4M3 scale under the tensor's own. Four-over-six has two candidates, and must choose the better."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ....backends.spec import Recipe
from ....backends.spec.formats import E2M1, E4M3, FLOAT32_TINY, Format
from .. import allowances
from ..evidence import Evidence
from ..rules import interval_of
from .base import Rules

# A candidate's scale, as a multiple of the one that maps the block's amax to 6.
TO_SIX = 1.0
TO_FOUR = 1.5


class Nvfp4Rules(Rules):
    tidy_padding = tuple(E4M3.values.index(value) for value in (2.0**-9, 2.0**-6, 0.125, 1.0))

    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        valid = is_candidate(evidence, block_amax, TO_SIX)
        if evidence.recipe.four_over_six:
            valid |= is_candidate(evidence, block_amax, TO_FOUR)
        return valid

    def choice_is_valid(self, evidence: Evidence) -> Tensor | None:
        """Either candidate passes when their errors agree to within what float32 loses in computing them."""
        if not evidence.recipe.four_over_six or evidence.recipe.stochastic:
            return None
        block_amax = evidence.block_amax
        ideal = block_amax / 6 / (evidence.tensor_amax / evidence.recipe.numerator)
        blur = evidence.inputs.abs() * evidence.leeway(allowances.ROUNDING)  # Bounds each difference's float32 error.
        if evidence.blocks.uncertainty is not None:
            blur = blur + evidence.blocks.uncertainty
        own = error_of(evidence.recipe, ((evidence.decoded - evidence.inputs).abs() - blur).clamp(min=0))
        valid = torch.zeros_like(own, dtype=torch.bool)
        for chosen, rival in ((TO_SIX, TO_FOUR), (TO_FOUR, TO_SIX)):
            valid |= is_candidate(evidence, block_amax, chosen) & (own <= _most_error(evidence, ideal * rival, blur))

        floored = (ideal < allowances.FLOORED_SELECTION.limit) | (block_amax < allowances.AMAX_FLOOR.limit)
        overflowed = (own > 2.0**127) | (evidence.tensor_amax > allowances.OVERFLOWED_SELECTION.limit)
        valid |= evidence.allows(allowances.FLOORED_SELECTION, floored)
        return valid | evidence.allows(allowances.OVERFLOWED_SELECTION, overflowed)

    def excused(self, evidence: Evidence) -> Tensor:
        amax = evidence.tensor_amax
        return evidence.allows(allowances.TINY_TENSOR, (amax > 0) & (amax < allowances.TINY_TENSOR.limit))

    def other_readings(self, evidence: Evidence, wrong: Tensor) -> Iterator[Evidence]:
        amax = evidence.blocks.amax
        if not evidence.recipe.has_amax or evidence.implied_amax is not None or evidence.values is not None:
            return
        if ((amax[:, 0] < evidence.leeway(allowances.AMAX_FLOOR)) & wrong).any():
            for floor in allowances.HIDDEN_FLOORS:
                yield replace(evidence, blocks=replace(evidence.blocks, amax=amax.clamp(min=floor)))


def is_candidate(evidence: Evidence, block_amax: Tensor, factor: float) -> Tensor:
    scales = evidence.scale_values
    slack = evidence.leeway(allowances.ROUNDING)
    per_amax = factor * evidence.recipe.bound / evidence.tensor_amax
    ideal = block_amax * per_amax
    floored = block_amax.clamp(min=evidence.leeway(allowances.AMAX_FLOOR)) * per_amax
    low, high = interval_of(E4M3, evidence.scales[:, None])
    valid = (low <= floored * (1 + slack)) & (ideal * (1 - slack) <= high)

    at_minimum = (scales == 2.0**-9) | (scales == 2.0**-6) | (scales == factor * 2.0**-6)
    valid |= evidence.allows(allowances.MINIMUM_SCALE, at_minimum & (ideal <= scales))
    underflowed = (ideal <= allowances.UNDERFLOWED_SCALE.limit * (1 + slack)) | (evidence.tensor_amax == 0)
    valid |= evidence.allows(allowances.UNDERFLOWED_SCALE, underflowed)
    return valid & (scales >= 0)


def _most_error(evidence: Evidence, ideal: Tensor, blur: Tensor) -> Tensor:
    """The largest error that a kernel can have computed for the candidate with this unrounded scale."""
    inputs = evidence.inputs
    slack = evidence.leeway(allowances.ROUNDING)
    tensor_scale = evidence.tensor_amax / evidence.recipe.numerator
    if evidence.blocks.uncertainty is not None:  # The other candidate's scale comes from the kernel's own amax.
        slack = slack + (evidence.blocks.uncertainty.amax(dim=1, keepdim=True) / evidence.block_amax).nan_to_num(0)
    errors = []
    for side in (1 - slack, 1 + slack):
        unit = nearest(E4M3, ideal * side) * tensor_scale
        errors.append(error_of(evidence.recipe, (nearest(E2M1, inputs / unit) * unit - inputs).abs() + blur))
    terms = inputs.shape[1]
    return torch.maximum(*errors) * (1 + terms * evidence.leeway(allowances.SUMMATION)) + terms * FLOAT32_TINY


def error_of(recipe: Recipe, distance: Tensor) -> Tensor:
    if recipe["rule"] == "absmax":
        return distance.amax(dim=1, keepdim=True)
    return (distance.square() if recipe["rule"] == "mse" else distance).sum(dim=1, keepdim=True)


def nearest(format: Format, values: Tensor) -> Tensor:
    levels, midpoints = _levels_and_midpoints(format, values.device)
    return levels.take(torch.bucketize(values.contiguous(), midpoints))


@cache
def _levels_and_midpoints(format: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(format.levels, dtype=torch.float64, device=device)
    return levels, (levels[:-1] + levels[1:]) / 2
