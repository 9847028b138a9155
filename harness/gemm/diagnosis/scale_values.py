"""Faults in how a scale is decoded, and in how often it is applied."""

from dataclasses import replace
from functools import partial
from itertools import product

from torch import Tensor

from ....backends.gemm.task import BOTH, Operand, Which
from .equal_scales import HARMLESS, is_right_under, tried_under
from .symptom import GemmFault, GemmSymptom, Sides, by_experiment, names_of, quantized_sides, reading_of, with_operands

_POWERS = {
    0: ("missing-scale", "it does not apply the {}"),
    2: ("repeated-scale", "it applies the {} twice"),
    -1: ("inverse-scales", "it takes the reciprocal of the {}"),
}
_LEVELS = {"scales": "scales", "tensor_scale": "tensor scale"}


def wrong_power(symptom: GemmSymptom) -> GemmFault | None:
    """A scale that is left out, applied twice or inverted."""
    for sides in quantized_sides(symptom.product):
        for level, words in _LEVELS.items():
            if any(getattr(symptom.task.parts[0].operand(which), level) is None for which in sides):
                continue
            for power, (cause, text) in _POWERS.items():
                reading = reading_of(sides, partial(_raised_to, power, level))
                if fault := symptom.fault_if(reading, cause, text.format(f"{words} of {names_of(sides)}")):
                    return fault
    return None


def _raised_to(power: int, level: str, operand: Operand) -> Tensor:
    return replace(operand, **{level: getattr(operand, level).double() ** power}).values


def zero_scales(symptom: GemmSymptom) -> GemmFault | None:
    def without_them(operand: Operand) -> Operand:
        emptied = operand.zeroed(operand.values == 0)
        return replace(emptied, scales=operand.scales.masked_fill(_is_that_of_zeros(operand), HARMLESS))

    def shows(symptom: GemmSymptom) -> bool:
        operands = [part.operand(which) for part in symptom.parts for which in BOTH]
        if symptom.task.from_x and symptom.output[symptom.wrong].isnan().all():
            return any(_is_that_of_zeros(part.a).any() or not part.a.values.any(1).all() for part in symptom.parts)
        if not any(_is_that_of_zeros(operand).any() for operand in operands):
            return False
        tried = symptom.tried(with_operands(symptom.task, BOTH, without_them))
        return tried is not None and tried.expectation.is_tight and not tried.count

    return by_experiment(symptom, shows, "zero-scales", "a block of zeros, or the scale that it has, spoils results")


def _is_that_of_zeros(operand: Operand) -> Tensor:
    """For each scale. E8M0 has no zero, so its least counts where nothing but zeros lies under it."""
    is_least = operand.scales < 2.0**-126
    return is_least & ~(operand.spread(is_least) & (operand.values != 0)).any()


def misused_scales(symptom: GemmSymptom) -> GemmFault | None:
    """Scales of some sizes are decoded as others, or some terms do not get their scale once."""
    for sides in quantized_sides(symptom.product):
        if is_right_under(HARMLESS, symptom, sides):
            return _misdecoded(symptom, sides)
        if is_right_under(1.0, symptom, sides):
            return _not_applied_once(symptom, sides)
    return None


def _misdecoded(symptom: GemmSymptom, sides: Sides) -> GemmFault | None:
    def shows(other: GemmSymptom) -> bool:
        return any(is_right_under(HARMLESS, other, each) for each in quantized_sides(other.product))

    for which in sides:
        others: Sides = tuple(each for each in sides if each != which)
        alone = tried_under(HARMLESS, symptom, others) if others else symptom
        # A loader may divide all scales by the largest, so that one is small only beside another.
        for scale, keeps_the_largest in product(_suspects(symptom, which), (False, True)):
            tried = alone and tried_under(scale, alone, (which,), keeps_the_largest)
            if tried and tried.count and (factor := tried.common_factor) is not None:
                text = f"it decodes some scales of {which} as others, such as {scale:.6g} as {scale * factor:.3g}"
                return GemmFault("misdecoded-scales", text, shows)
    return None


def _suspects(symptom: GemmSymptom, which: Which) -> list[float]:
    """The scale under the first wrong output's first term, and the least and the greatest of all."""
    part, row, column = symptom.first
    term = int((part.a.values[row] * part.b.values[column] != 0).int().argmax())
    operand = part.operand(which)
    found = [operand.spread(operand.scales).expand(operand.codes.shape)[row if which == "a" else column, term]]
    found += [operand.scales.where(operand.scales > 0, operand.scales.max()).min(), operand.scales.max()]
    return [scale for scale in dict.fromkeys(map(float, found)) if scale]


def _not_applied_once(symptom: GemmSymptom, sides: Sides) -> GemmFault | None:
    """With positive terms and a scale below 1, a result is too large without it, and too small with it twice."""
    positive = with_operands(symptom.task, BOTH, lambda operand: operand.zeroed(operand.levels < 0))
    tried = None if symptom.task.from_x else tried_under(HARMLESS, replace(symptom, task=positive), sides)
    if tried is None or not tried.count:
        return None
    ratios = (tried.output / tried.expectation.with_bias)[tried.wrong]

    def shows(other: GemmSymptom) -> bool:
        return is_right_under(1.0, other, sides)

    if ((ratios > 1) & (ratios < 1.01 / HARMLESS ** len(sides))).all():
        return GemmFault("missing-scale", f"some terms do not get the scale of {names_of(sides)}", shows)
    if ((ratios < 1) & (ratios > 0)).all():
        return GemmFault("repeated-scale", f"some terms get a scale of {names_of(sides)} more than once", shows)
    return None
