"""The families of GEMM cases. Each makes one matrix product of a given shape.

A sum is exact in any order if its terms are multiples of a power of two q, no code is subnormal, and their magnitudes
add up to less than `Product.exact_total` times q. The families of sums stay within that, and the judge checks it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from ...backends import reference
from ...backends.gemm.product import Factor, Product
from ...backends.gemm.task import BOTH, GemmPart, Operand, Which
from ...backends.spec.formats import E8M0
from ...backends.spec.operands import second_level
from ..case import Case
from . import operands
from .dice import Dice
from .operands import exponents_for, from_levels, large_levels, small_levels, with_either_sign

Span = tuple[int, int]

_USUAL_EXPONENTS = (-6, -1)
"""Of the scales of either operand in a sum. Results are then normal numbers in fp16 too."""
_SPIKE = 2**12


@dataclass(frozen=True)
class Draft:
    """What a family is asked to make."""

    product: Product
    m: int
    n: int
    k: int
    dice: Dice

    def factor(self, which: Which) -> Factor:
        return self.product.a if which == "a" else self.product.b

    def shape(self, which: Which) -> tuple[int, int]:
        return self.m if which == "a" else self.n, self.k

    def signed(self, which: Which, magnitudes: Sequence[float]) -> Tensor:
        return self.dice.choice(*self.shape(which), with_either_sign(self.factor(which), magnitudes))

    def scaled(self, which: Which, levels: Tensor, reach: float, span: Span, along_k: bool = False) -> Operand:
        factor = self.factor(which)
        exponents = exponents_for(self.dice, factor, self.shape(which), *span, along_k)
        if self.product.a.has_zero_points and self.product.b.has_zero_points:
            # A kernel may take K times their product out of its sum, in float32.
            reach = max(reach, factor.element.largest - math.isqrt(self.product.exact_total // (4 * self.k)))
        return from_levels(self.dice, factor, levels, reach, exponents, span[1] + 1)

    def thinned(self, levels: Tensor, mean_term: float, share: float) -> Tensor:
        """One operand's, with enough zeros for the terms to add up to that share of the exact total."""
        kept = share * self.product.exact_total / (mean_term * self.k)
        return levels if kept >= 1 else levels * self.dice.evenly(len(levels), self.k, kept)

    def one_in_each_row(self, which: Which) -> Tensor:
        """True everywhere else. The places are spread over K, and take in both of its ends."""
        rows = self.shape(which)[0]
        places = self.dice.integers(rows, 1, 0, self.k - 1)
        places[1:2] = self.k - 1
        places[2:3] = 0
        return self.dice.along(self.k) != places


def _mean_steps(magnitudes: Sequence[float]) -> float:
    """Their mean, in units of the greatest power of two that divides them all."""
    unit = min(2.0 ** ((int(each * 16) & -int(each * 16)).bit_length() - 5) for each in magnitudes)
    return fmean(magnitudes) / unit


def sums(
    draft: Draft, spans: tuple[Span, Span] = (_USUAL_EXPONENTS, _USUAL_EXPONENTS), signed: bool = True
) -> GemmPart:
    """`spans` has the exponents of the scales of a and of b."""
    of_a, of_b = small_levels(draft.product.a), small_levels(draft.product.b)
    varying = sum(draft.factor(which).scale_shape(1, draft.k)[1] > 1 for which in BOTH)
    if draft.k * 4 * 2**varying > draft.product.exact_total:
        of_b = of_b[:1]
    mean_term = _mean_steps(of_a) * _mean_steps(of_b) * 2**varying
    a, b = draft.signed("a", of_a), draft.thinned(draft.signed("b", of_b), mean_term, 0.7)
    if not signed:
        a, b = a.abs(), b.abs()
    return GemmPart(
        draft.scaled("a", a, of_a[-1], spans[0], along_k=True), draft.scaled("b", b, of_b[-1], spans[1], along_k=True)
    )


def scaled_sums(draft: Draft) -> GemmPart:
    """Its terms are positive, so that a sum has more bits than bf16 or fp16 holds."""
    part = sums(draft, signed=False)
    return GemmPart(operands.with_any_mantissas(draft.dice, part.a), operands.with_any_mantissas(draft.dice, part.b))


def tiny(draft: Draft) -> GemmPart:
    """As small as gradients, where the dtypes hold those. A weight-only kernel may keep its scales in fp16."""
    if draft.product.activation_dtype is None:
        return sums(draft, ((-35, -29), (-24, -18)))
    of_plain = (-26, -25) if draft.product.activation_dtype == torch.bfloat16 else (0, 3)
    a, b = (of_plain if draft.factor(which).dtype else (-12, -9) for which in BOTH)
    return sums(draft, (a, b))


def _scale_of_zeros(factor: Factor) -> float:
    """E8M0 has no zero, so quantizers give such a block its least scale."""
    return 2.0**-127 if factor.scale_format is E8M0 else 0.0


def zeros(draft: Draft) -> GemmPart:
    """Blocks of zeros with the scale that quantizers give them, scales of zero over other codes, and a row of zeros."""
    part = sums(draft)
    for which in BOTH:
        operand = part.operand(which)
        if operand.factor.is_quantized and operand.scales.numel() > 1:
            kind = draft.dice.integers(*operand.scales.shape, 0, 5)
            kind[-1, -1] = 0
            has_no_zero = operand.factor.scale_format is E8M0
            emptied = operand.zeroed(operand.spread(kind <= int(has_no_zero)))
            operand = replace(emptied, scales=operand.scales.masked_fill(kind <= 1, _scale_of_zeros(operand.factor)))
        part = part.with_operand(which, operand.zeroed(draft.dice.along(operand.rows)[:, None] == 3))
    return part


def zero_input(draft: Draft) -> GemmPart:
    """Nothing but padding, as in a server's first batch. Even a single row, or a whole tensor, then has no amax."""
    part = sums(draft)
    scales = torch.full_like(part.a.scales, _scale_of_zeros(draft.product.a))
    return replace(part, a=replace(part.a.zeroed(part.a.levels != 0), scales=scales))


def cancelling(draft: Draft) -> GemmPart:
    """Partial sums are large in any order, and the result is small.

    The terms are positive in the first half of K and negative in the second, and each half has one that is far larger.
    """
    product = draft.product
    of_a, of_b = small_levels(product.a), small_levels(product.b)
    most_a, most_b = operands.largest_power(product.a) / of_a[0], operands.largest_power(product.b) / of_b[0]
    spike_b = min(most_b, max(_SPIKE / most_a, 64))
    spike_a = min(most_a, _SPIKE / spike_b)
    share = 0.85 - 2 * spike_a * spike_b / product.exact_total
    a = draft.dice.choice(draft.m, draft.k, of_a)
    b = draft.thinned(draft.dice.choice(draft.n, draft.k, of_b), _mean_steps(of_a) * _mean_steps(of_b), share)
    first = draft.dice.number(max(draft.k // 8, 1))
    for column in (first, draft.k - 1 - first):
        a[:, column] = spike_a * of_a[0]
        b[:, column] = spike_b * of_b[0]
    a[:, draft.k // 2 :] *= -1
    reach_a, reach_b = max(spike_a * of_a[0], of_a[-1]), max(spike_b * of_b[0], of_b[-1])
    return GemmPart(draft.scaled("a", a, reach_a, _USUAL_EXPONENTS), draft.scaled("b", b, reach_b, _USUAL_EXPONENTS))


def _of_large_codes(draft: Draft, result_exponent: int, sparse: Which) -> GemmPart:
    """All of an output's terms have one sign."""
    product = draft.product
    magnitudes = {which: large_levels(draft.factor(which)) for which in BOTH}
    levels = {}
    for which in BOTH:
        factor = draft.factor(which)
        is_negative = draft.dice.along(draft.shape(which)[0])[:, None] % 2 == 1
        own = draft.dice.choice(*draft.shape(which), magnitudes[which])
        lowest_is_further = factor.is_integer and not factor.has_zero_points
        levels[which] = torch.where(is_negative, -own - int(lowest_is_further), own)
    mean_term = _mean_steps(magnitudes["a"]) * _mean_steps(magnitudes["b"])
    levels[sparse] = draft.thinned(levels[sparse], mean_term, 0.6)

    terms = min(draft.k, 0.6 * product.exact_total / mean_term)
    exponent = result_exponent - round(math.log2(terms * fmean(magnitudes["a"]) * fmean(magnitudes["b"])))
    made = []
    for which in BOTH:
        own = exponent // 2
        if product.activation_dtype:
            own = min(max(exponent, -12), 4)
        if dtype := draft.factor(which).dtype:
            own = 8 if dtype == torch.bfloat16 and result_exponent > 16 else 0
        made.append(draft.scaled(which, levels[which], magnitudes[which][-1], (own - 2, own)))
    return GemmPart(*made)


def large_sums(draft: Draft) -> GemmPart:
    return _of_large_codes(draft, 8, sparse="b")


def large_results(draft: Draft) -> GemmPart:
    """Its bf16 activations are beyond fp16 too, and the sums of the rows of `b` beyond 16 bits."""
    return _of_large_codes(draft, 22, sparse="a")


def _every_code(draft: Draft, which: Which) -> Operand:
    factor = draft.factor(which)
    if factor.dtype:
        return operands.plain(factor, operands.any_values(draft.dice, factor, draft.shape(which), -6, 4))
    codes = operands.finite_codes(factor)
    places = draft.dice.cycling(*draft.shape(which), len(codes))
    return operands.with_any_scales(draft.dice, factor, draft.dice.looked_up(places, codes, factor.element.code_dtype))


def _one_hot(draft: Draft, which: Which) -> Operand:
    """A plain value is a power of two, so that the product is only as inexact as the weight."""
    factor = draft.factor(which)
    if factor.dtype:
        operand = operands.plain(factor, draft.signed(which, (1.0, 2.0, 4.0)))
    else:
        codes = draft.dice.choice(*draft.shape(which), operands.upper_codes(factor), factor.element.code_dtype)
        operand = operands.with_any_scales(draft.dice, factor, codes)
    return operand.zeroed(draft.one_in_each_row(which))


def read_back(draft: Draft) -> GemmPart:
    """Each output is one element of `b`, times one of `a`."""
    return GemmPart(_one_hot(draft, "a"), _every_code(draft, "b"))


def read_back_a(draft: Draft) -> GemmPart:
    """The same for the codes of `a`. Its plain values come one to a row, since kernels may sum a row on its own."""
    if draft.product.a.is_quantized:
        return GemmPart(_every_code(draft, "a"), _one_hot(draft, "b"))
    powers = small_levels(draft.product.b)[:2]
    b = draft.scaled("b", draft.signed("b", powers), powers[-1], (-3, 0), along_k=True)
    return GemmPart(_every_code(draft, "a").zeroed(draft.one_in_each_row("a")), b)


def scale_range(draft: Draft) -> GemmPart:
    """Lone products under E8M0 scales from one end of their range to the other. The operands take turns along K."""
    made = []
    for turn, which in enumerate(BOTH):
        factor = draft.factor(which)
        shape = factor.scale_shape(*draft.shape(which))
        exponents = torch.zeros(shape, dtype=torch.int32, device=draft.dice.device)
        if factor.scale_format is E8M0:
            drawn = draft.dice.choice(*shape, (-127, -126, -125, -100, -64, -30, 30, 64, 100, 120), torch.int32)
            exponents = drawn * (draft.dice.along(shape[1]) % 2 == turn)
        level = small_levels(factor)[:2][-1]
        made.append(from_levels(draft.dice, factor, draft.signed(which, (level,)), level, exponents, 0))
    return GemmPart(made[0].zeroed(draft.one_in_each_row("a")), made[1])


def normal(draft: Draft) -> GemmPart:
    """Activations and weights as models have them, quantized by the reference."""
    made = []
    for which, family in zip(BOTH, ("normal", "weights"), strict=True):
        factor = draft.factor(which)
        case = Case(family, draft.shape(which), "bf16", draft.dice.number(2**31))
        recipe = factor.recipe.but(experts="none") if factor.experts and factor.is_quantized else factor.held_as
        if isinstance(recipe, torch.dtype):
            made.append(operands.plain(factor, case.task(Factor.parse("int8").recipe, str(draft.dice.device)).x))
            continue
        task = case.task(recipe, str(draft.dice.device))
        output = reference.quantize(task, {})
        shape = factor.scale_shape(*draft.shape(which))
        scales = factor.scale_format.decode(output.scales) if factor.scale_format else output.scales
        points = None if output.zero_points is None else output.zero_points.reshape(shape)
        second = second_level(task)["tensor_scale"].reshape(-1, 1) if factor.has_tensor_scale else None
        made.append(Operand(factor, output.codes, scales.reshape(shape), points, second))
    return GemmPart(*made)


@dataclass(frozen=True)
class GemmFamily:
    make: Callable[[Draft], GemmPart]
    reach: str
    applies_to: Callable[[Product], bool] = lambda _: True


def _has_exponents(product: Product) -> bool:
    return E8M0 in (product.a.scale_format, product.b.scale_format) and product.activation_dtype != torch.float16


GEMM_FAMILIES = {
    "sums": GemmFamily(sums, "ordinary"),
    "read-back": GemmFamily(read_back, "ordinary"),
    "read-back-a": GemmFamily(read_back_a, "ordinary"),
    "cancelling": GemmFamily(cancelling, "ordinary"),
    "scaled-sums": GemmFamily(scaled_sums, "ordinary", lambda product: product.activation_dtype is None),
    "zeros": GemmFamily(zeros, "edge"),
    "zero-input": GemmFamily(zero_input, "edge", lambda product: product.a.is_quantized),
    "large-sums": GemmFamily(large_sums, "edge"),
    "large-results": GemmFamily(large_results, "edge"),
    "tiny": GemmFamily(tiny, "edge"),
    "scale-range": GemmFamily(scale_range, "extreme", _has_exponents),
    "normal": GemmFamily(normal, "ordinary"),
}
