"""Marks that a fault leaves on wrong blocks, seen by laying them beside the reference's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....backends import reference
from ....backends.spec.formats import E4M3
from ...judge import allowances
from ...judge.blocks import judge_blocks
from ...judge.codes import code_faults
from ...judge.evidence import Evidence
from ...judge.rules import Rule, is_power_of_two
from ...judge.schemes import rules_for
from ...judge.schemes.nvfp4 import nearest
from .. import Attribution, Symptom
from ..dialect.observation import Observation

_LEAST_FOR_A_PATTERN = 8

_Mark = tuple[Attribution, Tensor]
"""A cause, and which blocks bear its mark."""


def by_signature(symptom: Symptom) -> Iterator[Attribution]:
    """A few blocks may bear a mark by chance, so most must."""
    broken = symptom.broken[symptom.wrong]
    if symptom.output.values is not None and (broken >= Rule.VALUE).any():
        return  # No inferred scale or code explains such values, so these would be marks of our own guesses.
    for found, marked in _marks(symptom, symptom.wrong):
        least = max(0.8 * len(marked), _LEAST_FOR_A_PATTERN)
        is_expected = found.id == symptom.expected and marked.any()
        if is_expected or (symptom.expected is None and int(marked.sum()) >= least):
            # An unmarked block that breaks another rule has another fault.
            claimed = symptom.wrong[torch.isin(broken, broken[marked].unique())]
            yield found.of(claimed, partial(_beyond_the_mark, symptom, found))
            return


def _marks(symptom: Symptom, blocks: Tensor) -> Iterator[_Mark]:
    seen = Observation.of(symptom.task, symptom.output, blocks)
    given = seen.evidence
    expected = seen.redone({}).evidence
    wrong_scale = rules_for(given.recipe).scale_faults(given, given.block_amax)[:, 0] > 0
    yield from ((found, marked & wrong_scale) for found, marked in _in_scales(given, expected))
    yield from _in_codes(given, expected, ~wrong_scale)


def _beyond_the_mark(symptom: Symptom, found: Attribution, blocks: Tensor) -> Tensor:
    """What blocks break that do not bear the mark. One with a mark on its scale must have right codes too."""
    broken = symptom.broken[blocks]
    marked = next((marked for each, marked in _marks(symptom, blocks) if each.id == found.id), broken == 0)
    return torch.where(marked, faults_of_the_codes(symptom, blocks) * (broken == Rule.SCALE), broken)


def faults_of_the_codes(symptom: Symptom, blocks: Tensor) -> Tensor:
    """With the scale left aside. The codes may have been made with the stored one, or with the right one."""
    seen = Observation.of(symptom.task, symptom.output, blocks)
    under_the_right_scale = replace(seen.redone({}).evidence, codes=seen.evidence.codes)
    rules = rules_for(symptom.task.recipe)
    stored, right = (code_faults(each, rules).amax(dim=1) for each in (seen.evidence, under_the_right_scale))
    return stored * (right > 0)


def by_exact_marks(symptom: Symptom) -> Iterator[Attribution]:
    """Marks that no block bears by chance."""
    recipe = symptom.task.recipe
    if not recipe.scales_are_powers_of_two or symptom.output.values is not None:
        return
    seen = Observation.of(symptom.task, symptom.output, symptom.wrong)
    scales = seen.evidence.scale_values[:, 0]
    if recipe.scale_format is None:
        marked = (scales > 0) & scales.isfinite() & ~is_power_of_two(scales)
        text = "the scales are not exact powers of two, and a packer ORs their mantissas into other exponents"
        found = Attribution("not-a-power-of-two", text, undone=partial(faults_of_the_codes, symptom))
    else:
        # Far from the bottom of the scale's range, the rule's exponent is not clamped.
        lifted = replace(seen.evidence.blocks, x=(seen.evidence.inputs * 2.0**64).float())
        unclamped = reference.quantize_blocks(lifted, recipe, {})[1].int() - 64
        off = (seen.evidence.scales.int() - 256 - unclamped).abs()
        marked = (unclamped <= 0) & (seen.evidence.block_amax[:, 0] > 0) & (off <= 1) & (seen.evidence.scales > 127)
        text = "the scale's exponent of a tiny block wraps around to a huge one, where it must stop at byte 0"
        found = Attribution("exponent-wrap", text)
    if marked.any():
        yield found.of(symptom.wrong[marked])
    elif _has_overflowed(seen):
        text = "an amax near the largest value overflows on the way to its exponent, and the scale is lost"
        yield Attribution("exponent-overflow", text, symptom.wrong)
    elif _has_stray_bits(seen, is_expected=symptom.expected == "stray-bits"):
        text = "scale bytes hold the right bits and others besides, as when a packer ORs in a neighbour's mantissa"
        yield Attribution("stray-bits", text, symptom.wrong, undone=partial(faults_of_the_codes, symptom))


def by_constant_blocks(symptom: Symptom) -> Iterator[Attribution]:
    """With zero points, a block of one value gets a scale that is far too small to reach that value."""
    if not symptom.task.recipe.has_zero_points or symptom.task.recipe.given or symptom.output.values is not None:
        return
    seen = Observation.of(symptom.task, symptom.output, symptom.wrong)
    given = seen.evidence
    is_constant = ((given.inputs == given.inputs[:, :1]) | ~seen.inside).all(dim=1)
    marked = is_constant & (2 * given.scale_values < seen.redone({}).evidence.scale_values)[:, 0]
    if marked.any():
        text = "a block of one value has no range, so its scale is zero or only a floor"
        yield Attribution("constant-block", text, symptom.wrong[marked])


def _has_stray_bits(seen: Observation, is_expected: bool) -> bool:
    """In every block, and not always the same ones, unless ordinary data has shown that already."""
    scales = (each.evidence.scale_values[:, 0] for each in (seen, seen.redone({})))
    exponents, right = (127 + each.log2().nan_to_num(0, 0, 0).round().int() for each in scales)
    is_varied = len(seen) >= 2 * _LEAST_FOR_A_PATTERN and len((exponents - right).unique()) > 2
    is_a_pattern = is_expected or (is_varied and len(exponents.unique()) > 1)
    return is_a_pattern and bool((exponents | right == exponents).all())


def by_part_of_the_block(symptom: Symptom) -> Iterator[Attribution]:
    """A block as long as its axis gets the scale of its first tile, or of all but its last few elements."""
    recipe = symptom.task.recipe
    size = symptom.task.grid.size
    if all(recipe.block) or recipe.given:
        return
    seen = Evidence.of(symptom.task, symptom.output)[symptom.wrong]
    tiles = [2**power for power in range(1, size.bit_length())]
    for length in dict.fromkeys([*reversed(tiles), *(size - size % tile for tile in tiles)]):
        part = replace(seen, blocks=replace(seen.blocks, x=seen.blocks.x[:, :length]), codes=seen.codes[:, :length])
        part = replace(part, withheld=frozenset(allowances.COUNTED), values=None)
        if length < size and seen.values is None and (judge_blocks(part) == 0).all():
            text = f"a block's scale comes from only the first {length:,} of its {size:,} elements"
            yield Attribution("partial-amax", text, symptom.wrong, undone=partial(faults_of_the_codes, symptom))
            return


def _has_overflowed(seen: Observation) -> bool:
    """All the blocks are in the dtype's top binade, and share a scale that stands in for Inf: NaN, the least, or 1."""
    at_the_top = seen.evidence.block_amax > torch.finfo(seen.dtype).max / 2
    is_e8m0 = seen.evidence.recipe.scale_format is not None
    return is_e8m0 and bool(at_the_top.all()) and seen.evidence.scales.unique().tolist() in ([0], [127], [255])


def _in_scales(given: Evidence, expected: Evidence) -> Iterator[_Mark]:
    recipe = given.recipe
    scales = given.scale_values[:, 0]
    right = expected.scale_values[:, 0]
    yield Attribution("zeroed-scales", "the scales are zero where they should not be"), (scales == 0) & (right > 0)
    yield Attribution("zeroed", "whole blocks come out as zeros"), (given.steps == 0).all(dim=1) & (scales <= right)
    varied = len(right.unique()) > 1  # Against one value, any wrong scale would look capped or shifted.
    if varied:
        cap = float(scales.nan_to_num(0).max())
        yield Attribution("scale-cap", f"the scales stop at {cap:.6g}"), (scales == cap) & (right > cap)
    if varied and recipe.scale_format is None:
        added = float((scales - right).nanmedian())
        text = f"{added * recipe.target:.2g} is added to each block's amax; an epsilon may only be a floor under it"
        fits = (scales - right - added).abs() <= added / 100 + scales * 2.0**-21
        yield Attribution("added-epsilon", text), fits & (added > scales * 2.0**-21)
    ratios = scales / right
    factor = float(ratios.nanmedian())
    tolerance = 0.13 if recipe.scale_format is E4M3 else 1e-5  # Two E4M3 roundings can move a ratio this far.
    if abs(factor - 1) > tolerance and 2.0**-20 < factor < 2.0**20:
        digits = 3 if abs(factor - 1) > 0.01 else 6
        text = f"the scales are {factor:.{digits}g} times what the rule gives"
        if (given.code_values == expected.code_values).double().mean() > 0.9:
            size = f"{max(factor, 1 / factor):.{digits}g} times too {'small' if factor < 1 else 'large'}"
            text += f" and the codes are unchanged, so values decode {size}"
        elif recipe.scheme == "fp8" and factor > 1 and abs((bound := recipe.target / factor) - round(bound)) < 1e-3:
            text += f", as under bound={round(bound)}; if that is meant, add it to the recipe"
        else:
            text += ", as with another largest value than the recipe's"
        yield Attribution("scale-factor", text, shows={"": f"{factor:.2g}"}), (ratios / factor - 1).abs() <= tolerance


def _in_codes(given: Evidence, expected: Evidence, has_a_valid_scale: Tensor) -> Iterator[_Mark]:
    same_scale = (given.scale_values / expected.scale_values - 1).abs() < 1e-6
    values = given.code_values
    right = expected.code_values.where(same_scale, nearest(given.recipe.element, given.scaled.nan_to_num(0)))

    def blocks_where(fits: Tensor) -> Tensor:
        return (same_scale[:, 0] | has_a_valid_scale) & fits.all(dim=1)

    text = "the magnitudes are right and the signs are not"
    yield Attribution("sign", text), blocks_where(values.abs() == right.abs())
    text = "codes are zero where they should not be"
    yield Attribution("zeroed", text), blocks_where((values == right) | (values == 0))
    divisors = given.block_amax[:, 0] / given.steps.abs().amax(dim=1)
    floor = float(divisors.where(divisors.isfinite(), torch.nan).nanmedian())
    units = given.units[:, 0]
    at_the_floor = ((divisors / floor - 1).abs() < 0.1) & (units < floor) & (units.max() > 2 * units.min())
    text = f"codes are made with a scale that is floored at about {floor:.1g}, and the stored scale is not"
    yield Attribution("floored-divisor", text), has_a_valid_scale & at_the_floor
    cap = float(values.float().abs().nan_to_num(0).max())
    text = f"codes saturate at {cap:g}, below the format's largest"
    yield Attribution("early-saturation", text), blocks_where(values == right.clamp(-cap, cap))
    largest = given.recipe.element.largest
    jumped = (values.abs() == largest) & (right.abs() < largest)
    start = float(right.abs().where(jumped, largest).min())
    text = f"values from about {start:g} up get the largest code, {largest:g}, as if they overflowed"
    beyond = right.abs() > start
    is_early = torch.where(beyond, values == largest * right.sign(), (values == right) | jumped)
    skips_a_level = any(start < level < largest for level in given.recipe.element.levels)
    yield Attribution("early-overflow", text), blocks_where(is_early) & skips_a_level
    far = ((given.codes.int() - expected.codes).abs() > 1).any(dim=1, keepdim=True)  # A neighbour is only rounding.
    holds_the_bits = (given.codes | expected.codes == given.codes) | (values == right)
    text = "codes hold the right bits and others besides, as when a byte is not cleared before it is ORed into"
    yield Attribution("stray-bits", text), blocks_where(far & holds_the_bits & same_scale)
