"""The judge: is one output, taken alone, a valid result of its recipe?

It works in float64, where the products of float32 inputs with codes and scales are exact, and it rounds nothing: it
looks up the interval that the stored code stands for and asks whether the input lies in it. It shares no rounding code
with the reference or with torch's narrow casts. Where float32 arithmetic or a floor that libraries use leaves room
for doubt, the output passes, because accusing a correct kernel is the worst thing that it can do.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import E4M3
from ...backends.spec.recipes import Recipe
from .codes import code_faults
from .evidence import Evidence
from .rules import AMAX_EPSILONS, LARGEST_EPSILON, Rule
from .scales import scale_is_valid, scale_values
from .screen import can_screen, cleared
from .selection import selection_is_valid

_LEAST_SCREENED, _MOST_SCREENED = 2**20, 2**27  # elements


def judge_blocks(evidence: Evidence) -> Tensor:
    """The first `Rule` that each block breaks, or 0."""
    if evidence.codes.numel() < _LEAST_SCREENED or not can_screen(evidence):
        return judge_unscreened(evidence)
    broken = torch.zeros(len(evidence), dtype=torch.uint8, device=evidence.codes.device)
    step = _MOST_SCREENED // evidence.codes.shape[1]
    for start in range(0, len(evidence), step):
        suspects = (~cleared(evidence[start : start + step])).nonzero()[:, 0] + start
        broken[suspects] = judge_unscreened(evidence[suspects])
    return broken


def judge_unscreened(evidence: Evidence) -> Tensor:
    broken = torch.zeros(len(evidence), dtype=torch.uint8, device=evidence.codes.device)
    for rows in evidence.chunks():
        broken[rows] = _judge_chunk(evidence[rows])
    return broken


def _judge_chunk(evidence: Evidence) -> Tensor:
    broken = element_faults(evidence).amax(dim=1)
    amax = evidence.blocks.amax
    if evidence.recipe.scheme == "nvfp4" and ((amax[:, 0] < LARGEST_EPSILON) & (broken > 0)).any():
        for epsilon in AMAX_EPSILONS:  # The tensor's amax may have been floored out of sight.
            floored = replace(evidence, blocks=replace(evidence.blocks, amax=amax.clamp(min=epsilon)))
            broken *= element_faults(floored).amax(dim=1) > 0
    return broken


def element_faults(evidence: Evidence) -> Tensor:
    """The `Rule` that each element breaks, or 0. A fault of the scale or the selection marks the whole block."""
    recipe, x = evidence.recipe, evidence.blocks.x.double()
    amax = evidence.blocks.amax.double()
    b = amax if recipe.per_tensor else x.abs().amax(dim=1, keepdim=True)
    scales, units = scale_values(recipe, evidence.scales), evidence.units()
    values = recipe.element.decode(evidence.codes, torch.float64)

    faults = code_faults(recipe, x, b, evidence.codes, scales, units)
    if recipe.four_over_six:
        chosen_well = selection_is_valid(recipe, x, b, amax, evidence.scales, values * units)
        faults = torch.where(chosen_well | (faults > 0).any(dim=1, keepdim=True), faults, Rule.SELECTION)
    faults = torch.where(scale_is_valid(recipe, b, amax, evidence.scales), faults, Rule.SCALE)

    # Under the largest floor such a block would decode to zeros, so zeros pass however they are written.
    smallest = min(level for level in recipe.element.levels if level > 0)
    negligible = b <= LARGEST_EPSILON * smallest / (2 * recipe.target)
    excused = negligible & (values * units == 0).all(dim=1, keepdim=True)
    if recipe.scheme == "nvfp4":
        excused |= (amax > 0) & (amax < 2.0**-105)  # 1/(s*D) overflows float32: there is no standard this low.
    faults = torch.where(values.isfinite() & scales.isfinite(), faults * ~excused, Rule.NOT_FINITE)
    if recipe.element.bits < 8:
        faults = torch.where(evidence.codes >> recipe.element.bits == 0, faults, Rule.NO_SUCH_CODE)
    return faults * (b.isfinite() & amax.isfinite())


def amax_is_valid(task: Task, quantized: Quantized) -> bool:
    """Exact, or floored. Anything goes for an all-zero tensor if it is finite, and for non-finite input."""
    if quantized.amax is None:
        return True
    true, stored = task.amax.double(), quantized.amax.double()
    floored = (true < stored) & ((stored <= LARGEST_EPSILON) | ((true == 0) & stored.isfinite()))
    flushed = (stored == 0) & (true < 2.0**-126)
    return bool((stored == true) | floored | flushed | ~true.isfinite())


def stale_padding(recipe: Recipe, quantized: Quantized) -> dict[str, Tensor]:
    """By field, the padding bytes that are neither zero nor what a block of zeros might get as its scale."""
    stale = {}
    for field, padding in quantized.padding.items():
        tidy = padding == 0
        if field == "scales" and recipe.scheme == "nvfp4":
            for value in (2.0**-9, 2.0**-6, 0.125, 1.0):
                tidy |= padding == E4M3.values.index(value)
        elif field == "scales":
            tidy |= (padding == 1) | (padding == 127)
        if not tidy.all():
            stale[field] = padding[~tidy]
    return stale
