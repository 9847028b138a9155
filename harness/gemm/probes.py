"""Finds out how a valid GEMM computes: its accumulator, the order of its scales, and how it rounds its weights."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ...backends.gemm.product import Factor
from ...backends.gemm.task import GemmTask, Operand
from ...backends.spec.formats import DTYPE_NAMES, Minifloat
from ...cases.gemm.dice import Dice
from ...cases.gemm.operands import unit_task, upper_codes
from .subject import GemmSubject

Formula = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""A lone product in float32, from the level and the scale of a, and those of b."""

UNKNOWN = "none of the usual"

_FLOAT32_BITS = 23
_DISTANCES = (1, 16, 32, 64, 128, 256, 512)
_SAMPLES = 4096
_CALLS = 6

_ORDERS: dict[str, Formula] = {
    "(sum * a's) * b's": lambda a, sa, b, sb: a * b * sa * sb,
    "(sum * b's) * a's": lambda a, sa, b, sb: a * b * sb * sa,
    "sum * (a's * b's)": lambda a, sa, b, sb: a * b * (sa * sb),
    "on each operand, before the product": lambda a, sa, b, sb: (a * sa) * (b * sb),
    "in float64": lambda a, sa, b, sb: (a.double() * sa * b * sb).float(),
}


@cache
def _weight_roundings(dtype: torch.dtype) -> dict[str, Formula]:
    name = DTYPE_NAMES[dtype]

    def to(values: Tensor) -> Tensor:
        return values.to(dtype).float()

    return {
        "not rounded": lambda x, _, code, scale: x * code * scale,
        f"scale rounded to {name}": lambda x, _, code, scale: x * code * to(scale),
        f"weight rounded to {name}": lambda x, _, code, scale: x * to(code * scale),
        f"scale and weight rounded to {name}": lambda x, _, code, scale: x * to(code * to(scale)),
        f"code, scale and weight rounded to {name}": lambda x, _, code, scale: x * to(to(code) * to(scale)),
        f"code and weight rounded to {name}": lambda x, _, code, scale: x * to(to(code) * scale),
        f"sum rounded to {name} before the scale": lambda x, _, code, scale: to(x * code) * scale,
        f"sum and scale rounded to {name}": lambda x, _, code, scale: to(x * code) * to(scale),
    }


def arithmetic_of(subject: GemmSubject, task: GemmTask, dtype: torch.dtype) -> dict[str, str]:
    """By step, at the task's shape. A step that the product lacks, or that no probe can reach, is left out."""
    found = {"output": DTYPE_NAMES[dtype]}
    if task.from_x:  # Such a layer chooses its own codes and scales.
        return found
    product = task.product
    steps = {"accumulator": _accumulator(subject, task)}
    if _has_a_float_scale(product.a) and _has_a_float_scale(product.b):
        steps["scales"] = _which_formula(subject, task, dtype, _ORDERS)
    elif product.a.dtype and _has_a_float_scale(product.b):
        steps["weight"] = _which_formula(subject, task, dtype, _weight_roundings(product.a.dtype))
    return found | {step: words for step, words in steps.items() if words}


def _has_a_float_scale(factor: Factor) -> bool:
    return factor.is_quantized and (factor.has_tensor_scale or not (factor.scale_format or factor.recipe.pow2))


def _exponents(factor: Factor) -> tuple[int, int]:
    """Those of a small and of the largest power of two that it holds as a normal number."""
    if factor.dtype:
        return -8, 15
    element = factor.element
    return max(element.min_exponent, -6) if isinstance(element, Minifloat) else 0, element.max_exponent


def _accumulator(subject: GemmSubject, task: GemmTask) -> str | None:
    """From 2^e + 1 - 2^e, with the large terms at the ends of K, and the 1 at some distance from the first."""
    m, n, k = task.shape
    (low_a, high_a), (low_b, high_b) = _exponents(task.product.a), _exponents(task.product.b)
    # In the last run before a move to float32, the 1 would meet the second large term.
    distances = [each for each in _DISTANCES if 2 * each < k][:n]
    if high_a - low_a + high_b - low_b < _FLOAT32_BITS or not distances:
        return None

    @cache
    def kept(bits: int) -> list[bool]:
        """For each distance."""
        of_a = min(bits, high_a - low_a)
        a = torch.full((m, k), 2.0**low_a, device=task.device)
        a[:, 0], a[:, -1] = 2.0 ** (low_a + of_a), -(2.0 ** (low_a + of_a))
        b = torch.zeros((n, k), device=task.device)
        b[:, 0] = b[:, -1] = 2.0 ** (low_b + bits - of_a)
        b[range(len(distances)), distances] = 2.0**low_b
        output = subject.experiment(unit_task(task, a, b))
        return [] if output is None else (output[0, : len(distances)] == 2.0 ** (low_a + low_b)).tolist()

    if not kept(_FLOAT32_BITS):
        return None
    if all(kept(_FLOAT32_BITS)):
        return "float32"
    width = bisect_left(range(_FLOAT32_BITS), True, key=lambda bits: not all(kept(bits))) - 1
    if width < 0:
        return None
    promoted = next((distance for distance, is_kept in zip(distances, kept(width + 2), strict=False) if is_kept), None)
    if promoted and promoted > 1:
        return f"{width} fraction bits, moved to float32 every {promoted} terms"
    return f"{width} fraction bits" + ("" if promoted else f", kept for over {distances[-1]} terms")


def _which_formula(
    subject: GemmSubject, task: GemmTask, dtype: torch.dtype, formulas: Mapping[str, Formula]
) -> str | None:
    """The first that gives a few lone products, which were chosen to tell them all apart."""
    m, n, k = task.shape
    samples, results = _telling_samples(task.product.a, task.product.b, dtype, tuple(formulas.values()))
    fits = torch.ones(len(formulas), dtype=torch.bool)
    for (a, a_scale, b, b_scale), expected in zip(samples.T.tolist(), results.T, strict=True):
        hot = torch.zeros((m, k), device=task.device)
        hot[:, 0] = a
        probe = unit_task(task, hot, torch.full((n, k), b, device=task.device))
        output = subject.experiment(
            probe.with_operand("a", partial(_under, a_scale)).with_operand("b", partial(_under, b_scale))
        )
        if output is None:
            return None
        fits &= expected == float(output[0, 0])
    return next((name for name, does_fit in zip(formulas, fits.tolist(), strict=True) if does_fit), UNKNOWN)


def _under(scale: float, operand: Operand) -> Operand:
    if operand.tensor_scale is not None:
        return replace(operand, tensor_scale=operand.tensor_scale * scale)
    return operand if operand.factor.dtype else replace(operand, scales=operand.scales * scale)


@cache
def _telling_samples(a: Factor, b: Factor, dtype: torch.dtype, formulas: tuple[Formula, ...]) -> tuple[Tensor, Tensor]:
    """A column for each call: the formulas' four arguments, and each formula's result."""
    dice = Dice("probes", torch.device("cpu"))

    def levels(factor: Factor) -> Tensor:
        if factor.dtype:
            return dice.mantissas(1, _SAMPLES)[0].to(factor.dtype).float()
        return dice.choice(1, _SAMPLES, [factor.element.values[code] for code in upper_codes(factor)])[0]

    def scales(factor: Factor) -> Tensor:
        return (
            torch.ones(_SAMPLES) if factor.dtype else dice.mantissas(1, _SAMPLES)[0] / 2.0**factor.element.max_exponent
        )

    level_a, scale_a, level_b, scale_b = levels(a), scales(a), levels(b), scales(b)
    if a.is_quantized and dtype != torch.float32:  # A float32 rounding shows only where the result is almost a tie.
        nearest = (level_a * scale_a * level_b * scale_b).to(dtype).double()
        tie = nearest + torch.exp2(nearest.abs().log2().floor() + math.log2(torch.finfo(dtype).eps / 2))
        scale_b = (tie / (level_a.double() * scale_a * level_b)).float()
    samples = torch.stack((level_a, scale_a, level_b, scale_b))
    results = torch.stack([formula(*samples).to(dtype).double() for formula in formulas])

    differs = (results[:, None] != results[None]).flatten(0, 1)
    times_told = torch.zeros(len(differs))
    chosen: list[int] = []
    for _ in range(_CALLS):
        worth = (differs * 0.1 ** times_told[:, None]).sum(0)
        worth[chosen] = -1
        chosen.append(int(worth.argmax()))
        times_told += differs[:, chosen[-1]]
    return samples[:, chosen], results[:, chosen]
