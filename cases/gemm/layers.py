"""Operands for a layer that quantizes its own input.

Such a layer finds each scale from its block's amax. So each block of `a` gets an anchor, an element of just the size
that gives the wanted scale. The column of `b` that meets an anchor is zero, so that the sums stay small.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...backends.gemm.product import Factor
from ...backends.gemm.task import GemmPart, Operand
from ...backends.spec.formats import E4M3
from .dice import Dice
from .operands import encoded

_LEAST_AMAX = 2.0**-7
"""Well above the floors that quantizers put under an amax."""
_GREATEST_AMAX = 2.0**15


def anchored(part: GemmPart, dice: Dice) -> GemmPart:
    """The nearest thing to `part` whose `a` is what its recipe makes of its own values."""
    a = part.a
    factor = a.factor
    top = _anchor(factor)
    is_empty = a.scales < 2.0**-126
    width = factor.block[1] or a.depth
    columns = dice.along(a.depth)
    lengths = (a.depth - columns // width * width).clamp(max=width)
    place = (columns % width + dice.number(width)) % lengths

    if factor.has_zero_points:
        is_anchor = place < 2
        codes = torch.where(is_anchor, torch.where(place == 0, -top - 1, top).to(torch.int8), a.codes)
    else:
        is_anchor = place == 0
        anchor = -top - 1 if factor.recipe.get("rule") == "centered" else top
        codes = encoded(factor, torch.where(is_anchor, anchor, a.levels.clamp(-top, top)))
    a = _with_reachable_scales(replace(a, codes=codes), top, is_empty)
    if factor.has_tensor_scale and not factor.recipe.given:
        a = _with_the_tensors_amax(a, dice.number(a.scales.shape[1]), is_anchor)
        is_empty = a.scales == 0
    return replace(part, a=a.zeroed(a.spread(is_empty)), b=part.b.zeroed(is_anchor))


def _anchor(factor: Factor) -> float:
    """Under a scale that is a power of two, every rule agrees on an amax that is one too."""
    recipe = factor.recipe
    if recipe.scales_are_powers_of_two:
        return 2.0**factor.element.max_exponent
    return max(level for level in factor.element.levels if level <= recipe.target)


def _floored(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) & 0x7F800000).view(torch.float32)


def _with_reachable_scales(a: Operand, top: float, is_empty: Tensor) -> Operand:
    if a.factor.scale_format is E4M3:
        scales = a.scales.clamp(2.0**-6, a.factor.recipe.bound)
    else:
        scales = _floored(a.scales.clamp(_LEAST_AMAX / top, _GREATEST_AMAX / top))
    second = None if a.tensor_scale is None else _floored(a.tensor_scale.clamp(2.0**-12, 8))
    return replace(a, scales=torch.where(is_empty, a.scales, scales), tensor_scale=second)


def _with_the_tensors_amax(a: Operand, block: int, is_anchor: Tensor) -> Operand:
    """One block of each row gets the largest scale, and holds nothing but its anchor."""
    scales = a.scales.clone()
    scales[:, block] = a.factor.recipe.bound
    in_the_block = torch.arange(a.depth, device=scales.device) // a.factor.block[1] == block
    return replace(a, scales=scales).zeroed(in_the_block & ~is_anchor)
