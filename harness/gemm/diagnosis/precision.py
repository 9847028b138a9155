"""Faults in which something is held in too few bits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....backends.gemm.task import BOTH, GemmPart, Operand, Which
from ....backends.spec.formats import DTYPE_NAMES
from ....cases.gemm.operands import largest_power, small_levels, unit_task
from ..judge import rounded, rounded_to_tf32, to_tf32
from .symptom import GemmFault, GemmSymptom, Reading, by_experiment, names_of, quantized_sides, reading_of

Rounding = Callable[[Tensor], Tensor]

_NARROW = (torch.bfloat16, torch.float16)
_ABSORBING = 2**12
"""A 16-bit sum of this size loses a term of 1. A valid accumulator does not."""


def _exact(part: GemmPart) -> Tensor:
    return part.a.values @ part.b.values.T


def _truncated(dtype: torch.dtype, values: Tensor) -> Tensor:
    nearest = values.float().to(dtype)
    went_up = nearest.double().abs() > values.abs()
    bits = nearest.view(torch.int32 if dtype == torch.float32 else torch.int16)
    return (bits - went_up.to(bits.dtype)).view(dtype).double()


def _saturated(dtype: torch.dtype, values: Tensor) -> Tensor:
    largest = torch.finfo(dtype).max
    return rounded(values.clamp(-largest, largest), dtype)


def _roundings() -> dict[str, Rounding]:
    """By the words that follow "is" or "are"."""
    found: dict[str, Rounding] = {}
    for dtype in _NARROW:
        found[f"rounded to {DTYPE_NAMES[dtype]}"] = partial(rounded, dtype=dtype)
    found["clamped and rounded to fp16"] = partial(_saturated, torch.float16)
    for dtype in _NARROW:
        found[f"truncated to {DTYPE_NAMES[dtype]}"] = partial(_truncated, dtype)
    return found


_ROUNDINGS = _roundings()
_OF_OPERANDS = _ROUNDINGS | {
    "truncated to TF32, as tl.dot does with float32 by default": to_tf32,
    "rounded to TF32, as torch's matmul does under allow_tf32": rounded_to_tf32,
    "rounded to E4M3": partial(_saturated, torch.float8_e4m3fn),
}


def narrow_sums(symptom: GemmSymptom) -> GemmFault | None:
    """A term of 1 is lost between a large sum and its opposite, and is kept without them."""
    if not _is_within_16_bit_sums(symptom):
        return None
    task = symptom.task
    product = task.product
    m, n, k = task.shape
    unit_a, unit_b = small_levels(product.a)[0], small_levels(product.b)[0]
    most_b = min(largest_power(product.b) / unit_b, 64)
    most_a = min(largest_power(product.a) / unit_a, _ABSORBING / most_b)
    run = min(math.ceil(_ABSORBING / (most_a * most_b)), (k - 1) // 3)
    if not run:
        return None
    columns = torch.arange(k, device=task.device)
    sign = ((columns >= 1) & (columns <= run)).float() - (columns >= k - run).float()
    between = (sign == 0).nonzero()[:, 0]
    places = between[torch.arange(n, device=task.device) * max(len(between) // n, 1) % len(between)]
    b = ((columns == places[:, None]) + sign.abs() * most_b) * unit_b
    with_them, without = (
        unit_task(task, (((sign == 0) + sign * size) * unit_a).expand(m, k), b) for size in (most_a, 0)
    )
    tried = symptom.tried(with_them)
    if tried is None or not tried.count or not symptom.is_mended_by(without):
        return None
    if not (tried.output[tried.wrong].abs() <= 2 * unit_a * unit_b).all():  # The large terms must have cancelled.
        return None
    lost = f"a term of 1 is lost between {run * most_a * most_b:,.0f} and its opposite"
    return GemmFault("narrow-sums", f"it keeps partial sums in 16 bits: {lost}", _is_within_16_bit_sums)


def _is_within_16_bit_sums(symptom: GemmSymptom) -> bool:
    """Whether every error is one that they can make. In fp16 they may overflow, or underflow."""
    error = (symptom.output - symptom.expectation.with_bias).abs()
    is_small = error <= symptom.total * (2.0**-7 if symptom.terms <= 2 else 2.0**-2) + 2.0**-24
    unscaled = torch.cat([part.a.levels.abs() @ part.b.levels.abs().T for part in symptom.parts])
    may_overflow = torch.maximum(unscaled, symptom.total) > torch.finfo(torch.float16).max
    return bool((is_small | (may_overflow & ~symptom.output.isfinite()) | ~symptom.wrong).all())


def saturating_sums(symptom: GemmSymptom) -> GemmFault | None:
    """Integer instructions that add neighbouring products in 16 bits."""

    def shows(symptom: GemmSymptom) -> bool:
        task = symptom.task
        is_odd = torch.arange(task.shape[2], device=task.device) % 2 == 1
        halves = (task.with_operand("b", lambda b, half=half: b.zeroed(half)) for half in (is_odd, ~is_odd))
        return all(map(symptom.is_mended_by, halves))

    if not (symptom.product.a.is_integer and symptom.product.b.is_integer):
        return None
    text = "sums of large products saturate or wrap: the even and the odd terms are each right alone"
    return by_experiment(symptom, shows, "narrow-sums", text)


def narrowing(symptom: GemmSymptom) -> GemmFault | None:
    for cause, text, result in _narrowings(symptom):
        if fault := symptom.fault_if(Reading(result, is_slight=True), cause, text):
            return fault
    text = "results are off by float32 roundings although every scale is a power of two, as when scales are derived"
    return by_experiment(symptom, _is_within_float32, "inexact-scales", text)


def _is_within_float32(symptom: GemmSymptom) -> bool:
    right = symptom.expectation
    room = 2.0**-20 * symptom.total
    return (
        right.is_exact and not replace(right, low=right.low - room, high=right.high + room).misses(symptom.output).any()
    )


def _narrowings(symptom: GemmSymptom) -> Iterator[tuple[str, str, Callable[[GemmPart], Tensor]]]:
    own = symptom.output.dtype
    name = DTYPE_NAMES[own]
    yield "output-rounding", f"it truncates the result to {name}", _of_the_result(partial(_truncated, own))
    yield "output-rounding", f"it rounds ties to {name} away from zero", _of_the_result(partial(_away_at_ties, own))
    for words, rounding in _ROUNDINGS.items():
        if symptom.expectation.bias is not None:
            yield "wrong-bias", f"the bias is {words}", partial(_with_a_narrow_bias, rounding)
        for offset in (0, 2 ** (symptom.product.b.element.bits - 1)) if symptom.product.b.has_zero_points else ():
            text = f"the sums of a that the zero points multiply are {words}"
            yield "narrow-sums", text, partial(_with_narrow_sums_of_a, rounding, offset)
    for words, rounding in _ROUNDINGS.items():
        if not words.endswith(name):
            text = f"the result is {words} before it is returned as {name}"
            yield "narrow-output", text, _of_the_result(rounding)
    if symptom.product.a.dtype:  # In a lone product by a power of two, nothing else would tell this from the next.
        for words, rounding in _OF_OPERANDS.items():
            yield (
                "narrow-operands",
                f"the activations are {words}",
                reading_of(("a",), lambda a, to=rounding: to(a.values)).result,
            )
    for words, rounding in _ROUNDINGS.items():
        for applied in _ways_to_narrow_early(symptom):
            missing = names_of(
                tuple(which for which in BOTH if which not in applied and _has_an_outer_scale(symptom, which))
            )
            text = f"the sum is {words} before the scale of {missing} is applied"
            for again in (False, True):
                yield "early-narrowing", text, partial(_narrowed_early, rounding, applied, again)
    for words, rounding in _ROUNDINGS.items():
        for which in quantized_sides(symptom.product):
            reading = reading_of(which, partial(_under_narrow_scales, rounding))
            yield "narrow-scales", f"the scales of {names_of(which)} are {words}", reading.result
        yield "narrow-scales", f"the product of the two scales is {words}", partial(_under_one_narrow_scale, rounding)
    for words, rounding in _OF_OPERANDS.items():
        for which in reversed(quantized_sides(symptom.product)):
            text = f"the values of {names_of(which)} are {words} before they are multiplied"
            yield "narrow-operands", text, reading_of(which, lambda each, to=rounding: to(each.values)).result
            yield (
                "narrow-operands",
                text,
                reading_of(which, lambda each, to=rounding: to(_under_narrow_scales(to, each))).result,
            )


def _of_the_result(rounding: Rounding) -> Callable[[GemmPart], Tensor]:
    """The bias is added first, as an epilogue does."""

    def result(part: GemmPart) -> Tensor:
        bias = 0 if part.bias is None else part.bias.double()
        return rounding(_exact(part) + bias) - bias

    return result


def _with_a_narrow_bias(rounding: Rounding, part: GemmPart) -> Tensor:
    return _exact(part) + (0 if part.bias is None else rounding(part.bias.double()) - part.bias)


def _with_narrow_sums_of_a(rounding: Rounding, offset: int, part: GemmPart) -> Tensor:
    """The zero points are taken out of the sum, and may count up from the lowest code."""
    b = part.b
    assert b.zero_points is not None
    sums = torch.stack([block.sum(1) for block in part.a.values.split(b.factor.block[1] or b.depth, dim=1)], dim=1)
    by_block = ((b.zero_points + offset) * b.multipliers).repeat_interleave(b.factor.block[0] or b.rows, dim=0)
    return _exact(part) - (rounding(sums) - sums) @ by_block[: b.rows].T


def _away_at_ties(dtype: torch.dtype, values: Tensor) -> Tensor:
    return rounded(values * (1 + 2.0**-22), dtype) if dtype != torch.float32 else values


def _outer_scale(operand: Operand) -> Tensor:
    """For each row, what can be applied after the sum."""
    scale = operand.multipliers if not operand.factor.block[1] else operand.tensor_scale
    if scale is None:
        return operand.multipliers.new_ones((operand.rows, 1))
    return operand.spread(scale.double()).expand(operand.rows, 1)


def _has_an_outer_scale(symptom: GemmSymptom, which: Which) -> bool:
    factor = symptom.task.parts[0].operand(which).factor
    return factor.is_quantized and (factor.has_tensor_scale or not factor.block[1])


def _ways_to_narrow_early(symptom: GemmSymptom) -> list[tuple[Which, ...]]:
    """The scales that may have been applied already."""
    outer = [which for which in BOTH if _has_an_outer_scale(symptom, which)]
    return [[], [()], [("a",), ("b",), ()]][len(outer)]


def _narrowed_early(rounding: Rounding, applied: tuple[Which, ...], again: bool, part: GemmPart) -> Tensor:
    """With `again`, the scales that follow are applied in the narrow dtype too."""
    scales = {"a": _outer_scale(part.a), "b": _outer_scale(part.b).T}
    result = _exact(part) / (scales["a"] * scales["b"]).clamp(min=2.0**-1000)
    for which in applied:
        result = result * scales.pop(which)
    result = rounding(result)
    for scale in scales.values():
        result = rounding(result * rounding(scale)) if again else result * scale
    return result


def _under_narrow_scales(rounding: Rounding, operand: Operand) -> Tensor:
    if operand.tensor_scale is not None:
        return replace(operand, tensor_scale=rounding(operand.tensor_scale.double())).values
    return replace(operand, scales=rounding(operand.scales.double())).values


def _under_one_narrow_scale(rounding: Rounding, part: GemmPart) -> Tensor:
    both = _outer_scale(part.a) * _outer_scale(part.b).T
    return _exact(part) / both.clamp(min=2.0**-1000) * rounding(both)
