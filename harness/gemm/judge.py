"""Which results a correct GEMM may give. It looks at the operands alone, and takes no family's word for anything.

Each output gets an interval, whose ends are then rounded to the output's dtype. For sums within the exact total under
scales that are powers of two, the interval is one number. Anything that widens it is one of these:

- float32 roundings, where a scale is no power of two or the kernel works it out itself;
- in a weight-only product, rounding the code, the scale or the weight to the activations' dtype;
- beyond the exact total, the most that an accumulator of 13 fraction bits can lose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.gemm.task import GemmPart, GemmTask, Operand
from ...backends.spec.formats import Minifloat

_FLOAT32 = 2.0**-24
"""The relative error of one rounding."""
_ROUNDINGS_OF_SCALES = 16
"""Up to four scales, each of which may come from a division that is off by two units, and their products."""
_MAGIC_OFFSET = 2**11
"""Kernels turn integers into floats by adding a power of two, and may take it off only after the scale."""


class _Interval(NamedTuple):
    low: Tensor
    high: Tensor

    def times(self, other: "_Interval") -> "_Interval":
        """`other` is not negative."""
        low = torch.minimum(self.low * other.low, self.low * other.high)
        return _Interval(low, torch.maximum(self.high * other.low, self.high * other.high))

    def joined(self, other: "_Interval") -> "_Interval":
        return _Interval(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))

    def perhaps_rounded(self, dtype: torch.dtype) -> "_Interval":
        """What is finer than bf16 may stand in for it: fp16 within its range, and TF32, even by truncation."""
        interval = self
        for rounding in (
            _to(dtype),
            *((_to_fp16_where_it_fits, to_tf32, rounded_to_tf32) if dtype == torch.bfloat16 else ()),
        ):
            interval = interval.joined(_Interval(rounding(self.low), rounding(self.high)))
        return interval

    def after_float32(self) -> "_Interval":
        """A product of two numbers may have been rounded to float32, before anything else was done with it."""
        return self.joined(_Interval(self.low.float().double(), self.high.float().double()))


def _point(values: Tensor) -> _Interval:
    return _Interval(values.double(), values.double())


def _to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda values: rounded(values, dtype)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest, by way of float32, and as float64 again."""
    return values.float().to(dtype).double()


def _to_fp16_where_it_fits(values: Tensor) -> Tensor:
    narrow = rounded(values, torch.float16)
    return torch.where(narrow.isfinite() & (narrow != 0), narrow, values)


def to_tf32(values: Tensor) -> Tensor:
    return (values.float().view(torch.int32) & -(2**13)).view(torch.float32).double()


def rounded_to_tf32(values: Tensor) -> Tensor:
    """With ties away from zero."""
    return to_tf32((values.float().view(torch.int32) + 2**12).view(torch.float32))


@dataclass(frozen=True, eq=False)
class Expectation:
    """All are M by N, in float64, and hold no bias."""

    exact: Tensor
    low: Tensor
    high: Tensor
    bias: Tensor | None
    is_tight: bool
    """Whether no accumulator can lose anything. Otherwise the bounds are so wide that passing them says little."""

    @cached_property
    def is_exact(self) -> bool:
        return torch.equal(self.low, self.high)

    @cached_property
    def with_bias(self) -> Tensor:
        return self.exact if self.bias is None else self.exact + self.bias

    def limits(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The least and the greatest valid output. The bias may come before the rounding or after it."""
        low, high = self.low, self.high
        if self.bias is not None:
            low = torch.minimum(low, rounded(low, dtype)) + self.bias
            high = torch.maximum(high, rounded(high, dtype)) + self.bias
        largest = torch.finfo(dtype).max  # A cast may saturate.
        return low.float().to(dtype).clamp(max=largest), high.float().to(dtype).clamp(min=-largest)

    def misses(self, output: Tensor) -> Tensor:
        """Where the M by N output is not valid."""
        low, high = self.limits(output.dtype)
        return ~((output >= low) & (output <= high))


def expect(task: GemmTask, derives_scales: bool = False) -> Expectation:
    """With `derives_scales`, even a scale that is a power of two may be off by float32 roundings."""
    parts = [part for part in task.parts if part.a.rows]
    bounds = [_bounds(part, task, derives_scales or task.from_x) for part in parts]
    exact, low, high, are_tight = zip(*bounds, strict=True)
    biases = [part.bias.double().expand(part.a.rows, -1) for part in parts if part.bias is not None]
    return Expectation(_joined(exact), _joined(low), _joined(high), _joined(biases) if biases else None, all(are_tight))


def _joined(by_expert: Sequence[Tensor]) -> Tensor:
    return by_expert[0] if len(by_expert) == 1 else torch.cat(list(by_expert))


def _bounds(part: GemmPart, task: GemmTask, derives_scales: bool) -> tuple[Tensor, Tensor, Tensor, bool]:
    a, b = part.a, part.b
    narrow = task.product.activation_dtype
    exact = a.values @ b.values.T
    terms, in_powers, is_within_the_total = _facts(a, b, task.product.exact_total)
    is_tight = terms <= 1 or is_within_the_total
    if is_within_the_total and in_powers and not derives_scales:
        return exact, exact, exact, True

    centre, radius, total = exact, torch.zeros_like(exact), a.values.abs() @ b.values.abs().T
    if narrow:
        (centre_a, radius_a), (centre_b, radius_b) = _as_narrowed(a, narrow), _as_narrowed(b, narrow)
        centre = centre_a @ centre_b.T
        radius = centre_a.abs() @ radius_b.T if radius_b is not None else radius
        radius = radius_a @ centre_b.abs().T if radius_a is not None else radius
        if terms > 1:  # Each product may be rounded too, and so may the sum before its scale.
            radius += total * torch.finfo(narrow).eps
    if derives_scales or not in_powers or not is_tight:
        blocks = max(a.scales.shape[1], b.scales.shape[1])  # A kernel may rescale its sum at each.
        with_offsets = _with_offsets(a, narrow) @ _with_offsets(b, narrow).T
        radius += _FLOAT32 * ((_ROUNDINGS_OF_SCALES + 2 * blocks) * with_offsets + terms * total)
    if not is_tight:  # Each term may lose a unit when it is aligned, and the sum another after each term.
        unit = _FLOAT32 if a.factor.is_integer and b.factor.is_integer else 2.0**-13
        radius += 2 * terms * unit * (_as_aligned(a) @ _as_aligned(b).T)
    bounds = _Interval(centre - radius, centre + radius)
    if narrow and terms <= 1:
        bounds = bounds.joined(_Interval(rounded(bounds.low, narrow), rounded(bounds.high, narrow)))
    if part.bias is not None:
        lost = 2 * _FLOAT32 * part.bias.abs()
        bounds = _Interval(bounds.low - lost, bounds.high + lost)
    return exact, bounds.low, bounds.high, is_tight


def _facts(a: Operand, b: Operand, exact_total: int) -> tuple[int, bool, bool]:
    """The most terms that an output has, whether all scales are powers of two, and whether every sum is exact."""
    used = (a.levels != 0).any(0) & (b.levels != 0).any(0)
    in_powers = bool(torch.stack([_are_powers(each.multipliers) & _are_powers(each.scales) for each in (a, b)]).all())
    terms, fits = [], []
    steps = []
    for operand in (a, b):
        # Tensor cores apply a byte's scale before they sum. A float scale may come before, if it is exact.
        inner = operand.levels * used
        terms.append((inner != 0).sum(1).max())
        fits.append(~_is_subnormal(operand, inner).any())
        if in_powers or operand.factor.scale_format:
            inner = inner * operand.spread(operand.scales)
        steps.append(inner.abs().double() / _common_power(inner))
    fits.append((steps[0] @ steps[1].T).max() < exact_total)
    most, fit = torch.stack((torch.stack(terms).min(), torch.stack(fits).all())).tolist()
    return most, in_powers, bool(fit)


def _are_powers(scales: Tensor) -> Tensor:
    """Zero counts as one."""
    return (scales.double().view(torch.int64) & (2**52 - 1) == 0).all()


def _is_subnormal(operand: Operand, levels: Tensor) -> Tensor:
    return (levels != 0) & (levels.abs() < _least_normal(operand))


def _least_normal(operand: Operand) -> float:
    factor = operand.factor
    if factor.dtype:
        return torch.finfo(factor.dtype).tiny
    return 2.0**factor.element.min_exponent if isinstance(factor.element, Minifloat) else 0.0


def _common_power(values: Tensor) -> Tensor:
    """For each row of float32 values, the greatest power of two that divides them all. Inf for a row of zeros."""
    magnitudes = values.abs()
    bits = magnitudes.view(torch.int32)
    without_the_lowest_bit = (bits & (bits - 1)).view(torch.float32)
    lowest_bit = torch.where(bits & (2**23 - 1) == 0, magnitudes, magnitudes - without_the_lowest_bit)
    return lowest_bit.masked_fill_(bits == 0, torch.inf).amin(1, keepdim=True)


def _as_aligned(operand: Operand) -> Tensor:
    """Magnitudes as an accumulator aligns them, which is by a subnormal code's nominal exponent."""
    levels = operand.levels.abs()
    return levels.clamp(min=_least_normal(operand)) * (levels != 0) * operand.spread(operand.multipliers)


def _with_offsets(operand: Operand, narrow: torch.dtype | None) -> Tensor:
    """The magnitudes that a kernel may add up, if it takes zero points and offsets out of the sum."""
    offset = 0
    if operand.factor.is_integer and narrow:
        offset = _MAGIC_OFFSET
    elif operand.factor.has_zero_points:
        offset = 2**operand.factor.element.bits
    return (operand.levels.abs() + offset) * operand.spread(operand.multipliers)


def _as_narrowed(operand: Operand, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The middle of what a weight may become in the activations' dtype, and how far from that it may lie."""
    if operand.factor.dtype:
        return operand.values, None

    def maybe(interval: _Interval) -> _Interval:
        return interval.after_float32().perhaps_rounded(dtype)

    scales = maybe(_point(operand.scales))
    levels = maybe(_point(operand.levels))
    weights = maybe(levels.times(_Interval(*map(operand.spread, scales))))
    if operand.tensor_scale is not None:
        second = maybe(_point(operand.tensor_scale))
        both = _Interval(*map(operand.spread, maybe(scales.times(second))))
        weights = maybe(weights.times(second)).joined(maybe(levels.times(both)))
    if operand.zero_points is not None:
        # The zero point may be scaled on its own, with codes that are signed or that count up from the lowest.
        for offset in (0, 2 ** (operand.factor.element.bits - 1)):
            codes = maybe(_point(operand.codes.double() + offset).times(_Interval(*map(operand.spread, scales))))
            low, high = map(operand.spread, maybe(_point(operand.zero_points + offset).times(scales)))
            weights = weights.joined(maybe(_Interval(codes.low - high, codes.high - low)))
    return (weights.low + weights.high) / 2, (weights.high - weights.low) / 2
