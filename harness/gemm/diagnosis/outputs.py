"""Faults of the epilogue, and of dealing rows out to experts."""

from dataclasses import replace
from functools import partial

import torch

from ....backends.gemm.task import GemmPart, Operand
from ....backends.spec.formats import E8M0
from .symptom import GemmFault, GemmSymptom, Reading, by_experiment


def wrong_bias(symptom: GemmSymptom) -> GemmFault | None:
    def shows(symptom: GemmSymptom) -> bool:
        if symptom.expectation.bias is None:
            return False
        return symptom.is_mended_by(symptom.task.with_parts(lambda part: replace(part, bias=None)))

    if not shows(symptom):
        return None
    bias = symptom.expectation.bias
    assert bias is not None
    of_zeros = symptom.subject.experiment(symptom.task.with_operand("b", lambda b: b.zeroed(b.levels != 0)))
    how = "it applies the bias wrongly: the result is right without one"
    if of_zeros is not None:
        given = of_zeros.double()
        if not given.any():
            how = "it does not add the bias"
        elif torch.equal(given, bias):
            how = "it adds the bias at the wrong step, though a product of zeros gives it back"
        elif torch.equal(given.sort().values, bias.sort().values):
            how = "it adds each column's bias to another column"
        elif len(times := (given / bias)[bias != 0].float().bfloat16().unique()) == 1:
            how = f"it adds {float(times[0]):g} times the bias"
    return GemmFault("wrong-bias", how, shows)


def other_expert(symptom: GemmSymptom) -> GemmFault | None:
    """The result is right once every expert has the same weight and the same scales."""

    def shows(symptom: GemmSymptom) -> bool:
        first = symptom.first[0]

        def like_the_first(part: GemmPart) -> GemmPart:
            a = part.a
            if a.factor.is_quantized and a.factor.recipe.per_tensor:
                a = replace(a, scales=first.a.scales)
            if a.tensor_scale is not None and len(a.tensor_scale) == 1:
                a = replace(a, tensor_scale=first.a.tensor_scale)
            return GemmPart(a, first.b, first.bias)

        return len(symptom.task.parts) > 1 and symptom.is_mended_by(symptom.task.with_parts(like_the_first))

    if not symptom.product.experts or not shows(symptom):
        return None
    by_expert = symptom.wrong.any(1).split([part.a.rows for part in symptom.parts])
    if symptom.product.experts == "offsets" and any(rows.any() and not rows.all() for rows in by_expert):
        text = "it gives some of an expert's rows to another: the result is right once all have the same weight"
        return GemmFault("expert-offsets", text, shows, strays=True)
    text = "it takes another expert's weight or scales: the result is right once all have the same"
    return GemmFault("expert-leak", text, shows, strays=True)


def empty_experts(symptom: GemmSymptom) -> GemmFault | None:
    def shows(symptom: GemmSymptom) -> bool:
        has_some = len(symptom.parts) < len(symptom.task.parts)
        return has_some and symptom.is_mended_by(replace(symptom.task, parts=tuple(symptom.parts)))

    text = "an expert without a row spoils the others' results, which are right once it is left out"
    return by_experiment(symptom, shows, "expert-offsets", text)


def constant_factor(symptom: GemmSymptom) -> GemmFault | None:
    factor = symptom.common_factor
    if not factor or symptom.terms < 2:  # Lone products under one misdecoded code or scale are off by one factor too.
        return None
    reading = Reading(lambda part: part.a.values @ part.b.values.T * factor)
    text = f"results are {factor:.4g} times what they should be"
    if E8M0 in (symptom.product.a.scale_format, symptom.product.b.scale_format) and factor in (0.25, 0.5, 2, 4):
        return symptom.fault_if(reading, "scale-bias", f"{text}, as when E8M0 is decoded with another bias than 127")
    return symptom.fault_if(reading, "output-factor", text)


def slight_factor(symptom: GemmSymptom) -> GemmFault | None:
    """One that is too near 1 to be read off any output, and that their roundings together leave little room for."""
    rough = symptom.under_other_scales
    if rough is None or rough.count < 8 or (factors := _possible_factors(rough)) is None:
        return None
    factor = sum(factors) / 2

    def shows(other: GemmSymptom) -> bool:
        found = _possible_factors(other)
        return found is not None and found[0] - 2.0**-18 <= factor <= found[1] + 2.0**-18

    return by_experiment(symptom, shows, "output-factor", f"results are {factor:.6g} times what they should be")


def _possible_factors(symptom: GemmSymptom) -> tuple[float, float] | None:
    """The least and the greatest under which every exact result would round to its output."""
    right, output = symptom.expectation, symptom.output
    bias = 0 if right.bias is None else right.bias
    beyond = (torch.nextafter(output, torch.full_like(output, limit)).double() for limit in (-torch.inf, torch.inf))
    room = 2.0**-21 * symptom.total + (0 if right.bias is None else right.exact.abs() * torch.finfo(output.dtype).eps)
    below, above = ((each + output) / 2 - bias for each in beyond)
    ends = torch.stack((below - room, above + room))[:, (right.exact != 0) & output.isfinite()]
    ends = ends / right.exact[(right.exact != 0) & output.isfinite()]
    if not ends.numel():
        return None
    least, greatest = float(ends.amin(0).max()), float(ends.amax(0).min())
    return (least, greatest) if least <= greatest else None


def misplaced_outputs(symptom: GemmSymptom) -> GemmFault | None:
    def shows(symptom: GemmSymptom) -> bool:
        """To within the roundings that may part a valid result from the exact one."""
        right = symptom.expectation
        if _is_transposed(symptom):
            return True
        if right.bias is not None:
            without = symptom.tried(symptom.task.with_parts(lambda part: replace(part, bias=None)))
            return without is not None and without.count > 0 and shows(without)
        low, high = (each[symptom.wrong].sort().values for each in (right.low, right.high))
        return not replace(right, low=low, high=high).misses(symptom.output[symptom.wrong].sort().values).any()

    text = "it stores the right results in the wrong places"
    if _is_transposed(symptom):
        text = "it returns the transposed result"
    return by_experiment(symptom, shows, "misplaced-outputs", text) if symptom.count >= 8 else None


def _is_transposed(symptom: GemmSymptom) -> bool:
    m, n, _ = symptom.task.shape
    return m == n and not symptom.expectation.misses(symptom.output.T).any()


def carried_sums(symptom: GemmSymptom) -> GemmFault | None:
    """A wrong output is right once all other rows of both operands are zero, and is not zero when its own terms are."""

    def shows(symptom: GemmSymptom) -> bool:
        if symptom.task.from_x or symptom.product.experts:
            return False
        part, row, column = symptom.first
        along = partial(torch.arange, device=symptom.task.device)
        in_a, in_b = along(part.a.rows)[:, None] == row, along(part.b.rows)[:, None] == column

        def is_wrong_with(a: Operand, b: Operand) -> bool | None:
            tried = symptom.tried(replace(symptom.task, parts=(replace(part, a=a, b=b),)))
            return None if tried is None else bool(tried.wrong[row, column])

        if is_wrong_with(part.a.zeroed(~in_a), part.b.zeroed(~in_b)) is not False:
            return False
        return bool(is_wrong_with(part.a.zeroed(in_a), part.b) or is_wrong_with(part.a, part.b.zeroed(in_b)))

    if symptom.terms < 8 or not symptom.expectation.exact[symptom.wrong][0]:  # It might then be right by chance.
        return None
    return by_experiment(symptom, shows, "carried-sums", "it adds other outputs' terms to an output's own")


def left_at_zero(symptom: GemmSymptom) -> GemmFault | None:
    """Whole rows or columns, or a tile, so that it is no matter of their values."""

    def shows(symptom: GemmSymptom) -> bool:
        return not symptom.output[symptom.wrong].any()

    if symptom.terms < 8 or not shows(symptom):
        return None
    rows, columns = (symptom.wrong.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    if symptom.count < 0.8 * len(rows) * len(columns) or symptom.count == 1:
        return None
    m, n, _ = symptom.task.shape
    where = f"rows {rows[0]} to {rows[-1]} and columns {columns[0]} to {columns[-1]}"
    return GemmFault("unwritten", f"of {m} by {n} results, those in {where} are left at zero", shows)
