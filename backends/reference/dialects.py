"""Which knobs bear on a recipe, and what a dialect comes to for it."""

from collections.abc import Collection, Mapping
from functools import cache

import torch

from ..spec import Recipe
from ..spec.formats import DTYPE_NAMES
from ..spec.transforms import TRANSFORMS
from . import codebook, fp8, integer, mx, nvfp4
from .formulas import with_definitions
from .knobs import Dialect, Knob

REFERENCE_SCHEMES = {"nvfp4": nvfp4, "mx": mx, "fp8": fp8, "integer": integer, "codebook": codebook}
"""Each has `quantize`, and `KNOBS` in the order in which a quantizer meets them.

Of two knobs that explain a block, a report names the first.
"""

PLACEMENTS = {
    name: Knob(
        "placement", "where a fused kernel rounds", {each: transform.in_words(each) for each in transform.placements}
    )
    for name, transform in TRANSFORMS.items()
}


def every_knob() -> list[Knob]:
    """A name recurs where several schemes have a knob for the same step."""
    return [*PLACEMENTS.values(), *(knob for scheme in REFERENCE_SCHEMES.values() for knob in scheme.KNOBS)]


@cache
def knobs_for(recipe: Recipe) -> dict[str, Knob]:
    knobs = [knob for knob in REFERENCE_SCHEMES[recipe.scheme].KNOBS if knob.applies(recipe)]
    if recipe.transform:
        knobs.insert(0, PLACEMENTS[recipe["before"]])
    return {knob.name: knob for knob in knobs}


def contrast(recipe: Recipe, name: str, values: Mapping[str, str]) -> str:
    """What each backend does, given their values for the named knob, in blocks where both are valid."""
    knob = knobs_for(recipe)[name]
    statements = (
        knob.statement(who, value, recipe) + (" (a defect, which breaks no rule here)" if value in knob.defects else "")
        for who, value in values.items()
    )
    return with_definitions("; ".join(statements), recipe)


def settle(recipe: Recipe, dialect: Dialect) -> dict[str, str]:
    """A value for every knob of the recipe. Values meant for other recipes are passed over."""
    return {
        name: dialect[name] if dialect.get(name) in knob.choices else knob.default
        for name, knob in knobs_for(recipe).items()
    }


def for_dtype(settings: dict[str, str], dtype: torch.dtype) -> dict[str, str]:
    """With the dtype's name for `input`, in the knobs that round an intermediate result."""
    as_the_input = (name for name in ("scaled-type", "multiplier-type") if settings.get(name) == "input")
    return settings | dict.fromkeys(as_the_input, DTYPE_NAMES[dtype])


def departures(recipe: Recipe, dialect: Dialect) -> dict[str, str]:
    """The knobs that are not at their default."""
    knobs = knobs_for(recipe)
    return {name: value for name, value in settle(recipe, dialect).items() if value != knobs[name].default}


def without_defects(recipe: Recipe, dialect: Dialect) -> dict[str, str]:
    knobs = knobs_for(recipe)
    return {name: value for name, value in departures(recipe, dialect).items() if value not in knobs[name].defects}


def without(dialect: Dialect, names: Collection[str]) -> dict[str, str]:
    """With these knobs back at their defaults."""
    return {name: value for name, value in dialect.items() if name not in names}
