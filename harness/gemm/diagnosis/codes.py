"""Faults in which code is taken, and in what it stands for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....backends.gemm.arguments import as_quantized, frame_of
from ....backends.gemm.product import Factor, Product
from ....backends.gemm.task import BOTH, GemmPart, Operand, Which
from ....backends.native.misreadings import Misreading, misreadings
from ....backends.native.scale_storage import ROW_MAJOR
from ....backends.native.shapes import FormError
from ....cases.gemm.case import GemmCase
from ....cases.gemm.dice import Dice
from ....cases.gemm.operands import at_unit_scale, encoded, finite_codes, small_levels, unit_task
from ....cases.gemm.suites import WHOLE_TILES
from .symptom import (
    GemmFault,
    GemmSymptom,
    Reading,
    by_experiment,
    names_of,
    quantized_sides,
    reading_of,
    with_operands,
)

_PERIOD = 8
"""A code may be decoded in another way in each place of a packed word."""
_MOST_CALLS = 4


def shared_misreadings(symptom: GemmSymptom, which: Which, field: str) -> Iterator[Misreading]:
    """The ways of misreading bytes that quantizers and checkpoints have too."""
    storage = symptom.subject.kernel(symptom.product).form(which).storage
    frame = frame_of(symptom.parts[0].operand(which))
    if frame.recipe.has_given_block_scales:
        frame = frame._replace(recipe=frame.recipe.but(scale="dynamic"))
    return (each for each in misreadings(replace(storage, scales=ROW_MAJOR), frame) if each.field == field)


def as_misread(misreading: Misreading, operand: Operand) -> Tensor:
    """Its values, or NaN where the misreading does not fit its shape."""
    try:
        read = misreading.apply(as_quantized(operand), frame_of(operand))
    except (FormError, RuntimeError):
        return torch.full_like(operand.values, torch.nan)
    scale_format = operand.factor.scale_format
    scales = (scale_format.decode(read.scales) if scale_format else read.scales).reshape(operand.scales.shape)
    return replace(operand, codes=read.codes, scales=scales, zero_points=read.zero_points).values


def misread_codes(symptom: GemmSymptom) -> GemmFault | None:
    for which in quantized_sides(symptom.product):
        for field in ("codes", "zero_points"):
            for misreading in shared_misreadings(symptom, which[-1], field):
                text = f"it reads {names_of(which)} as if the {misreading.text}"
                if symptom.output.isfinite().any() and (
                    fault := symptom.fault_if(
                        reading_of(which, partial(as_misread, misreading)), misreading.cause, text
                    )
                ):
                    return fault
    return None


def other_rule(symptom: GemmSymptom) -> GemmFault | None:
    """A layer that quantizes its input by another rule than was named does not reproduce it."""
    product = symptom.product
    if not symptom.task.from_x:
        return None

    def is_right_under(other: Product, symptom: GemmSymptom) -> bool:
        kernel = symptom.subject.offered(other)
        case = kernel and GemmCase("sums", WHOLE_TILES, 0).fitted(other, kernel.needs(other))
        return case is not None and symptom.is_mended_by(case.task(other, str(symptom.task.device)))

    if is_right_under(product, symptom):
        return None
    for recipe in product.a.recipe.siblings():
        other = Product(Factor(recipe, product.experts), product.b)
        if recipe.rounds_its_input_to_nearest and is_right_under(other, symptom):
            return GemmFault("other-recipe", f"it quantizes x as --a {other.a} does", lambda _: True)
    return None


def without_zero_points(operand: Operand) -> Operand:
    if operand.zero_points is None:
        return operand
    largest = operand.factor.element.largest
    codes = operand.levels.clamp(-largest - 1, largest).to(torch.int8)
    return replace(operand, codes=codes, zero_points=torch.zeros_like(operand.zero_points))


def misused_zero_points(symptom: GemmSymptom) -> GemmFault | None:
    for which in BOTH:
        if symptom.task.parts[0].operand(which).zero_points is None or (which == "a" and symptom.task.from_x):
            continue

        def shows(symptom: GemmSymptom, which: Which = which) -> bool:
            return symptom.is_mended_by(symptom.task.with_operand(which, without_zero_points))

        ignored = reading_of((which,), lambda operand: replace(operand, zero_points=None).values)
        how = "ignores" if symptom.follows(ignored) else "misapplies"
        text = f"it {how} the zero points of {which}: the result is right once they are all zero"
        if fault := by_experiment(symptom, shows, "stored-zero-point", text):
            return fault
    return None


def misdecoded_codes(symptom: GemmSymptom) -> GemmFault | None:
    """Each code is read back alone, and the table that comes of it must give the wrong outputs."""
    tables: dict[Which, Tensor] = {}
    examples: dict[Which, str] = {}
    for which in ("b",) if symptom.task.from_x else BOTH:
        is_quantized = symptom.task.parts[0].operand(which).factor.is_quantized
        table = _table_of(symptom, which) if is_quantized else None
        if table is not None and (example := _difference(symptom, which, table)):
            tables[which], examples[which] = table, example

    def result(part: GemmPart) -> Tensor:
        a, b = (_by_table(part.operand(which), tables.get(which)) for which in BOTH)
        return a @ b.T

    if not tables:
        return None
    text = f"it decodes codes of {names_of(tuple(tables))} as other values: {next(iter(examples.values()))}"
    return symptom.fault_if(Reading(result), "misdecoded-codes", text)


def _by_table(operand: Operand, table: Tensor | None) -> Tensor:
    if table is None:
        return operand.values
    places = torch.arange(operand.depth, device=table.device) % _PERIOD
    levels = table[operand.codes.view(torch.uint8).long(), places]
    levels = levels if operand.zero_points is None else levels - operand.spread(operand.zero_points)
    return levels * operand.spread(operand.multipliers)


def _table_of(symptom: GemmSymptom, which: Which) -> Tensor | None:
    """What each byte stands for, in each place of a word. Codes that were not reached keep their right values."""
    task = symptom.task
    m, n, k = task.shape
    own, other = (m, n) if which == "a" else (n, m)
    factor = task.parts[0].operand(which).factor
    codes = torch.tensor(finite_codes(factor), device=task.device).to(factor.element.code_dtype)
    right = factor.element.decode(torch.arange(256, device=task.device).to(torch.uint8), torch.float64)
    table = right[:, None].repeat(1, _PERIOD)
    places = torch.arange(other, device=task.device) % min(_PERIOD, k)
    one_hot = (torch.arange(k, device=task.device) == places[:, None]).float()
    zeros = torch.zeros((own, k), device=task.device)
    blank = unit_task(task, *((zeros, one_hot) if which == "a" else (one_hot, zeros)))
    for start in range(0, min(len(codes), _MOST_CALLS * own), own):
        tried = codes[(start + torch.arange(own, device=task.device)) % len(codes)]
        operand = replace(at_unit_scale(factor, zeros), codes=tried[:, None].repeat(1, k))
        read = symptom.tried(blank.with_operand(which, lambda _, operand=operand: operand))
        if read is None:
            return None
        output, wrong = (each if which == "a" else each.T for each in (read.output, read.wrong))
        columns = torch.arange(_PERIOD, device=task.device) % min(_PERIOD, other, k)
        rows = tried.view(torch.uint8).long()
        table[rows] = torch.where(wrong[:, columns], output[:, columns].double(), table[rows])
    return table


def _difference(symptom: GemmSymptom, which: Which, table: Tensor) -> str | None:
    """In words. None if there is none, or if in some place no code comes back as a number."""
    element = symptom.task.parts[0].operand(which).factor.element
    right = element.decode(torch.arange(256, device=table.device).to(torch.uint8), torch.float64)[:, None]
    differs = (table != right) & right.isfinite()
    if not differs.any() or not table[right.isfinite()[:, 0]].nan_to_num(0).any(0).all():
        return None
    code, place = differs.nonzero()[0].tolist()
    others = int(differs.any(1).sum()) - 1
    return f"{float(right[code]):.6g} as {float(table[code, place]):.4g}" + (f", and {others} more" if others else "")


def misplaced_codes(symptom: GemmSymptom) -> GemmFault | None:
    """The result is wrong with nothing but signs, which any table gets right, and right once one side's are equal."""
    mending: list[Which] = [which for which in BOTH if _is_mended_by_equal_codes(which, symptom)]
    if not mending:
        return None
    text = f"it takes elements of {mending[0]} from other places: the result is right once they are all equal"
    if len(mending) == 2:
        text = "it pairs the wrong elements of a and b along K: the result is right once those of either are all equal"
    return GemmFault("misplaced-codes", text, partial(_is_mended_by_equal_codes, mending[-1]), strays=True)


def _is_mended_by_equal_codes(which: Which, symptom: GemmSymptom) -> bool:
    def with_levels(operand: Operand, signs: Tensor) -> Operand:
        return replace(
            without_zero_points(operand), codes=encoded(operand.factor, signs * small_levels(operand.factor)[0])
        )

    task = symptom.task
    if task.from_x:
        return False
    k = task.shape[2]
    is_left_out = ~Dice("thinned", task.device).evenly(1, k, min(2048 / k, 1))  # Which keeps the sums exact.
    signs = with_operands(task, BOTH, lambda operand: with_levels(operand, operand.levels.sign()))
    signs = signs.with_operand("a" if which == "b" else "b", lambda operand: operand.zeroed(is_left_out))
    equal = signs.with_operand(which, lambda operand: with_levels(operand, -torch.ones_like(operand.levels)))
    return symptom.is_mended_by(equal) and symptom.still_shows_in(signs)
