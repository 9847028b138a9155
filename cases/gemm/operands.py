"""Builds an operand of any format from the levels and the sizes of scales that a family asks for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ...backends.gemm.product import Factor
from ...backends.gemm.task import GemmPart, GemmTask, Operand
from ...backends.spec.formats import E4M3, Minifloat
from .dice import Dice, powers_of_two

_E4M3_EXPONENTS = (-6, 7)
"""Those of its normal powers of two, short of the binade that holds NaN."""


@cache
def small_levels(factor: Factor) -> tuple[float, ...]:
    """A few magnitudes that are small multiples of the first. None is subnormal."""
    if factor.dtype or factor.element.largest >= 3:
        return 1.0, 2.0, 3.0
    return tuple(level for level in (0.25, 0.5, 1.0) if level in factor.element.levels)


@cache
def large_levels(factor: Factor) -> tuple[float, ...]:
    """Magnitudes near the top of the format. Plain values are as large as the outliers of activations."""
    if factor.dtype:
        return 1024.0, 2048.0
    element = factor.element
    if factor.is_integer:
        return tuple(float(math.ceil(element.largest * share)) for share in (0.6, 0.79, 0.99, 1.0))
    step = 2.0 ** (element.max_exponent - 2)
    return tuple(step * count for count in (4, 5, 6, 7) if step * count in element.levels)


def largest_power(factor: Factor) -> float:
    """The largest power of two that it holds with either sign, whatever its zero point."""
    return 4096.0 if factor.dtype else 2.0**factor.element.max_exponent


def with_either_sign(factor: Factor, magnitudes: Sequence[float]) -> list[float]:
    """Not every codebook has both."""
    levels = [sign * magnitude for magnitude in magnitudes for sign in (1, -1)]
    return [level for level in levels if factor.dtype or level in factor.element.levels]


@cache
def finite_codes(factor: Factor) -> tuple[int, ...]:
    if factor.is_integer:
        return tuple(map(int, factor.element.levels))
    return tuple(code for code, value in enumerate(factor.element.values) if math.isfinite(value))


@cache
def _code_table(factor: Factor, device: torch.device) -> tuple[Tensor, Tensor]:
    element = factor.element
    codes = [element.values.index(level) for level in element.levels]
    return torch.tensor(element.levels, device=device), torch.tensor(codes, dtype=torch.uint8, device=device)


def encoded(factor: Factor, levels: Tensor) -> Tensor:
    """The codes of float32 levels that the format holds. For a level that it lacks, that of the next one above."""
    if factor.dtype or factor.is_integer:
        return levels.to(factor.dtype or torch.int8)
    known, codes = _code_table(factor, levels.device)
    places = torch.bucketize(levels.contiguous(), known, out_int32=True).clamp_(max=len(known) - 1)
    return codes.index_select(0, places.flatten()).view(levels.shape)


def exponents_for(dice: Dice, factor: Factor, shape: tuple[int, int], low: int, high: int, along_k: bool) -> Tensor:
    """One for each block. Neighbouring rows differ, and with `along_k` a row's blocks differ by up to one more."""
    down, across = (shape[0], 1) if factor.dtype else factor.scale_shape(*shape)
    span = high - low + 1
    by_row = dice.integers(down, 1, 1, max(span - 1, 1)).cumsum(0, dtype=torch.int32) % span + low
    if across == 1 or not along_k:
        return by_row.expand(down, across)
    steps = dice.integers(down, across, 0, 1)
    steps[:, 1] = 1 - steps[:, 0]
    return by_row + steps


def from_levels(dice: Dice, factor: Factor, levels: Tensor, reach: float, exponents: Tensor, top: int) -> Operand:
    """`reach` is the greatest magnitude among the levels, and `top` the greatest exponent that may come."""
    if factor.dtype:
        return plain(factor, levels * powers_of_two(exponents))
    operand = with_exponents(factor, levels, exponents, top)
    if factor.has_zero_points:
        room = int(factor.element.largest - reach)
        points = dice.integers(len(exponents), exponents.shape[1], -room - 1, room)
        levels = levels + operand.spread(points)
        operand = replace(operand, zero_points=points)
    return replace(operand, codes=encoded(factor, levels))


def plain(factor: Factor, values: Tensor) -> Operand:
    return Operand(factor, values.to(factor.dtype), torch.ones((1, 1), device=values.device))


def with_exponents(factor: Factor, codes: Tensor, exponents: Tensor, top: int) -> Operand:
    """Scales that are these powers of two, as far as the format holds them."""
    if factor.scale_format is not E4M3:
        return Operand(factor, codes, powers_of_two(exponents))
    shift = top - _E4M3_EXPONENTS[1] + 2 if factor.has_tensor_scale else 0
    scales = powers_of_two((exponents - shift).clamp(*_E4M3_EXPONENTS))
    if not factor.has_tensor_scale:
        return Operand(factor, codes, scales)
    if factor.recipe["scale"] != "row":
        return Operand(factor, codes, scales, tensor_scale=scales.new_full((1, 1), 2.0**shift))
    by_row = powers_of_two(torch.arange(len(codes), dtype=torch.int32, device=codes.device)[:, None] % 3)
    return Operand(factor, codes, scales, tensor_scale=2.0**shift / by_row)


def with_any_mantissas(dice: Dice, operand: Operand) -> Operand:
    """Float scales get all of their bits."""
    factor = operand.factor
    if operand.tensor_scale is not None:
        return replace(operand, tensor_scale=operand.tensor_scale * dice.mantissas(len(operand.tensor_scale), 1))
    if factor.dtype or factor.scale_format or factor.recipe.pow2:
        return operand
    return replace(operand, scales=operand.scales * dice.mantissas(*operand.scales.shape))


def with_any_scales(dice: Dice, factor: Factor, codes: Tensor) -> Operand:
    """Scales of every kind, under which the largest code stands for about 1 to 10. Zero points are any too."""
    shape = factor.scale_shape(*codes.shape)
    top = 3 - factor.element.max_exponent
    operand = with_exponents(factor, codes, dice.integers(*shape, top - 3, top), top)
    mixed = with_any_mantissas(dice, operand)
    if factor.scale_format is E4M3:
        operand = replace(mixed, scales=E4M3.decode((dice.cycling(*shape, 126) + 1).to(torch.uint8)))
    else:  # Under a power of two, no rounding of the scale can hide a wrong code.
        operand = replace(mixed, scales=torch.where(dice.integers(*shape, 0, 2) == 0, operand.scales, mixed.scales))
        operand = mixed if shape == (1, 1) else operand
    if factor.has_zero_points:
        return replace(
            operand, zero_points=dice.integers(*shape, int(factor.element.levels[0]), int(factor.element.largest))
        )
    return operand


def any_values(dice: Dice, factor: Factor, shape: tuple[int, int], low: int, high: int) -> Tensor:
    """Plain values with all of their bits, between those powers of two."""
    magnitudes = dice.mantissas(*shape) * powers_of_two(dice.integers(*shape, low, high))
    return (magnitudes * dice.choice(*shape, (1.0, -1.0))).to(factor.dtype)


@cache
def upper_codes(factor: Factor) -> tuple[int, ...]:
    """Those that are large enough for fp16 to hold their product with any other."""
    element = factor.element
    least = element.largest / (8 if isinstance(element, Minifloat) else 2)
    return tuple(code for code in finite_codes(factor) if abs(element.values[code]) >= least)


def at_unit_scale(factor: Factor, levels: Tensor) -> Operand:
    """An operand whose values are these float32 levels."""
    if factor.dtype:
        return plain(factor, levels)
    ones = levels.new_ones(factor.scale_shape(*levels.shape))
    by_row = factor.recipe.get("scale") == "row"
    second = levels.new_ones((len(levels) if by_row else 1, 1)) if factor.has_tensor_scale else None
    points = torch.zeros_like(ones, dtype=torch.int32) if factor.has_zero_points else None
    return Operand(factor, encoded(factor, levels), ones, points, second)


def unit_task(like: GemmTask, a: Tensor, b: Tensor) -> GemmTask:
    """The product of these levels, with every scale 1. With experts there is a single one."""
    product = like.product
    bias = None if like.parts[0].bias is None else b.new_zeros(len(b))  # It may choose the kernel.
    return GemmTask(
        product, (GemmPart(at_unit_scale(product.a, a), at_unit_scale(product.b, b), bias),), from_x=like.from_x
    )
