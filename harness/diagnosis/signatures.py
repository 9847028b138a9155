"""Marks that a fault leaves on wrong blocks, seen by laying them beside the reference's."""

from collections.abc import Iterator
from itertools import chain

from torch import Tensor

from ...backends.spec.formats import E4M3
from ..judge.evidence import Evidence
from ..judge.rules import is_power_of_two
from . import Attribution, Symptom
from .observation import Observation

_LEAST_FOR_A_PATTERN = 8

_Mark = tuple[Attribution, Tensor]
"""A cause, and which blocks bear its mark."""


def by_signature(symptom: Symptom) -> Iterator[Attribution]:
    """A few blocks may bear a mark by chance, so most must."""
    seen = Observation.of(symptom.task, symptom.output, symptom.wrong)
    given = seen.evidence
    expected = seen.redone({}).evidence
    for found, marked in chain(_in_scales(given, expected), _in_codes(given, expected)):
        if int(marked.sum()) >= max(0.8 * len(marked), _LEAST_FOR_A_PATTERN):
            yield found.of(symptom.wrong)
            return


def _in_scales(given: Evidence, expected: Evidence) -> Iterator[_Mark]:
    recipe = given.recipe
    scales = given.scale_values[:, 0]
    right = expected.scale_values[:, 0]
    if recipe.scales_are_powers_of_two and recipe.scale_format is None:
        yield Attribution("not-a-power-of-two", "the scales are not exact powers of two"), ~is_power_of_two(scales)
    varied = len(right.unique()) > 1  # Against one value, any wrong scale would look capped or shifted.
    if varied:
        cap = float(scales.nan_to_num(0).max())
        yield Attribution("scale-cap", f"the scales stop at {cap:.6g}"), (scales == cap) & (right > cap)
    if varied and recipe.scale_format is None:
        added = float((scales - right).nanmedian())
        text = f"{added * recipe.target:.2g} is added to each block's amax; an epsilon may only be a floor under it"
        fits = (scales - right - added).abs() <= added / 100 + scales * 2.0**-23
        yield Attribution("added-epsilon", text), fits & (added > scales * 2.0**-21)
    ratios = scales / right
    factor = float(ratios.nanmedian())
    tolerance = 0.13 if recipe.scale_format is E4M3 else 1e-5  # Two E4M3 roundings can move a ratio this far.
    if abs(factor - 1) > tolerance:
        text = f"the scales are {factor:.3g} times what the rule gives, as with another largest value than the format's"
        yield Attribution("scale-factor", text), (ratios / factor - 1).abs() <= tolerance


def _in_codes(given: Evidence, expected: Evidence) -> Iterator[_Mark]:
    same_scale = (given.scale_values / expected.scale_values - 1).abs()[:, 0] < 1e-6
    values = given.code_values
    right = expected.code_values

    def blocks_where(fits: Tensor) -> Tensor:
        return same_scale & fits.all(dim=1)

    text = "the magnitudes are right and the signs are not"
    yield Attribution("sign", text), blocks_where(values.abs() == right.abs())
    cap = float(values.float().abs().nan_to_num(0).max())
    text = f"codes saturate at {cap:g}, below the format's largest"
    yield Attribution("early-saturation", text), blocks_where(values == right.clamp(-cap, cap))
    text = "codes are zero where they should not be"
    yield Attribution("zeroed", text), blocks_where((values == right) | (values == 0))
    far = ((given.codes.int() - expected.codes).abs() > 1).any(dim=1, keepdim=True)  # A neighbour is only rounding.
    holds_the_bits = (given.codes | expected.codes == given.codes) | (values == right)
    text = "codes hold the right bits and others besides, as when a byte is not cleared before it is ORed into"
    yield Attribution("stray-bits", text), blocks_where(far & holds_the_bits)
