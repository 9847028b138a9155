"""Marks that a fault leaves on wrong blocks, seen by laying them beside the reference's."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from ...backends.spec.recipes import Recipe
from ..judge import Evidence
from ..judge.rules import is_power_of_two
from ..judge.scales import scale_values

_LEAST_FOR_A_PATTERN = 8


def signatures(given: Evidence, expected: Evidence) -> Iterator[tuple[str, str, Tensor]]:
    """A cause, its text, and which blocks bear its mark. A few blocks may bear one by chance, so most must."""
    scales, right_scales = (scale_values(given.recipe, side.scales)[:, 0] for side in (given, expected))
    same_scale = (scales / right_scales - 1).abs() < 1e-6
    for cause, text, marked in chain(
        _in_scales(given.recipe, scales, right_scales), _in_codes(given, expected, same_scale)
    ):
        if int(marked.sum()) >= max(0.8 * len(marked), _LEAST_FOR_A_PATTERN):
            yield cause, text, torch.ones_like(marked)
            return


def _in_scales(recipe: Recipe, scales: Tensor, right_scales: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    if recipe.pow2:
        yield "not-a-power-of-two", "the scales are not exact powers of two", ~is_power_of_two(scales)
    varied = len(right_scales.unique()) > 1  # Against one value, any wrong scale would look capped or shifted.
    if varied:
        cap = float(scales.nan_to_num(0).max())
        yield "scale-cap", f"the scales stop at {cap:.6g}", (scales == cap) & (right_scales > cap)
    if varied and recipe.scale_format is None:
        added = float((scales - right_scales).nanmedian())
        text = f"{added * recipe.target:.2g} is added to each block's amax; an epsilon may only be a floor under it"
        error = (scales - right_scales - added).abs()
        yield "added-epsilon", text, (error <= added / 100 + scales * 2.0**-23) & (added > scales * 2.0**-21)
    ratios = scales / right_scales
    factor, tolerance = float(ratios.nanmedian()), 0.13 if recipe.scheme == "nvfp4" else 1e-5
    if abs(factor - 1) > tolerance:
        text = f"the scales are {factor:.3g} times what the rule gives, as with another largest value than the format's"
        yield "scale-factor", text, (ratios / factor - 1).abs() <= tolerance


def _in_codes(given: Evidence, expected: Evidence, same_scale: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    values, right = (given.recipe.element.decode(side.codes) for side in (given, expected))
    cap = float(values.abs().nan_to_num(0).max())
    # A neighbouring code is a matter of rounding.
    far = ((given.codes.int() - expected.codes).abs() > 1).any(dim=1, keepdim=True)
    for cause, text, fits in (
        ("sign", "the magnitudes are right and the signs are not", values.abs() == right.abs()),
        (
            "early-saturation",
            f"codes saturate at {cap:g}, below the format's largest",
            values == right.clamp(-cap, cap),
        ),
        ("zeroed", "codes are zero where they should not be", (values == right) | (values == 0)),
        (
            "stray-bits",
            "codes hold the right bits and others besides, as when a byte is not cleared before it is ORed into",
            far & ((given.codes | expected.codes == given.codes) | (values == right)),
        ),
    ):
        yield cause, text, same_scale & fits.all(dim=1)
