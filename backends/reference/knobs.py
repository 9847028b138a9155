"""Knobs: the choices that the reference can be told to make differently. These are the ones that schemes share.

A knob's `values` are choices that correct kernels make. Its `defects` are common mistakes, kept so that a report can
show a cause by reproducing it. A knob's name is a cause id, an option of `reference` and a key in recordings.

Each value has a sentence, which reports use. It has no subject, so that it can follow a backend's name: "rounds each
square first". `formulas.py` has the letters of the formulas, and the names in braces.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..spec import Recipe
from ..spec.formats import DTYPE_NAMES, Minifloat
from .formulas import filled_in

Dialect = Mapping[str, str]
"""Values by knob name. A knob left out has its default."""


@dataclass(frozen=True)
class Defect:
    cause: str
    text: str


@dataclass(frozen=True)
class Knob:
    name: str
    about: str
    values: Mapping[str, str]
    """What a kernel with each value does. The default comes first."""
    defects: Mapping[str, Defect] = field(default_factory=dict)
    applies: Callable[[Recipe], bool] = lambda _: True

    @property
    def default(self) -> str:
        return next(iter(self.values))

    @property
    def choices(self) -> tuple[str, ...]:
        return (*self.values, *self.defects)

    def only(self, applies: Callable[[Recipe], bool]) -> "Knob":
        return replace(self, applies=applies)

    def statement(self, who: str, value: str, recipe: Recipe | None = None) -> str:
        """That `who` has the value, in words."""
        if value in self.defects:
            return f"in {who}, {filled_in(self.defects[value].text, recipe)}"
        return f"{who} {filled_in(self.values[value], recipe)}"


def smallest_scales(*floors: str) -> dict[str, str]:
    return {"0": "puts no floor under the scale"} | {floor: f"keeps the scale at {floor} or more" for floor in floors}


def amax_floors(*floors: str) -> dict[str, str]:
    return {
        floor: "puts no floor under a block's {b}" if floor == "0" else f"raises a block's {{b}} to at least {floor}"
        for floor in floors
    }


def in_16_bits(defect: Defect) -> dict[str, Defect]:
    """The defect for bf16 and for fp16, with the dtype's name in place of `{}` in its text."""
    return {dtype: replace(defect, text=defect.text.format(dtype)) for dtype in ("bf16", "fp16")}


def in_16_bits_or_as_input(defect: Defect) -> dict[str, Defect]:
    """Also for plain torch code, which computes in whatever dtype it is given."""
    return in_16_bits(defect) | {"input": replace(defect, text=defect.text.format("the input's dtype"))}


def rounded_to(scale_type: str, dtype: torch.dtype) -> str:
    """The name of the dtype to which a value of `scale-type` rounds a scale before codes are made with it."""
    return DTYPE_NAMES[dtype] if scale_type == "input" else scale_type.removeprefix("returned-as-")


def rounded_when_stored(scale_type: str) -> str:
    """That to which it rounds the scale afterwards."""
    return scale_type.removesuffix("-when-stored") if scale_type.endswith("-when-stored") else "fp32"


SCALE_FLOORS = smallest_scales("2^-126", "1e-12", "1e-10", "1e-8", "2^-23")
TIE_RULES = {
    "ties-even": "rounds an exact tie to the even code",
    "ties-away": "rounds an exact tie away from zero",
    "ties-toward-zero": "rounds an exact tie toward zero",
    "ties-up": "rounds an exact tie up",
    "ties-down": "rounds an exact tie down",
}
ELEMENT_SCALINGS = {
    "x*e": "multiplies each element by {e}",
    "x/s": "divides each element by the scale",
    "x*(1/s)": "multiplies each element by the reciprocal of the scale",
}
ZERO_BLOCK_SCALES = {
    "1": "gives a block of zeros the scale 1",
    "0": "gives a block of zeros the scale 0",
    "input-epsilon": "gives a block of zeros the epsilon of the input's dtype as its scale",
}
SATURATES_AT_THE_FORMAT = {"format": "clamps to the lowest and highest values that the format has"}
TRUNCATION = Defect("truncation", "elements are truncated toward zero, not rounded to nearest")
EPSILONS = ("1e-38", "1e-30", "1e-20", "1e-12", "1e-10", "1e-8", "1e-6", "1e-5", "1e-4")
LARGE_EPSILONS = {
    value: Defect("large-epsilon", f"the block's amax is floored at {value}, which crushes ordinary small blocks")
    for value in ("1e-3", "1e-2")
}
UNDERFLOW = Defect("scale-underflow", "the scale of a tiny block underflows, and its reciprocal is infinite")
UNROUNDED = Defect("unrounded-scale", "codes are made with the scale before rounding, not with the stored one")
CODES_UNDER_THE_STORED_SCALE = {"stored": "makes the codes with the scale that it stores"}
_BYTE_AS_VALUE = Defect("scale-byte-as-value", "elements are divided by the exponent byte, not by the scale it encodes")

INPUT = Knob(
    "input",
    "how the input is read",
    {"exact": "keeps subnormal input", "flush-subnormals": "reads subnormal input as zero, as fast math does"},
    in_16_bits(Defect("narrowed-input", "the input is rounded to {} before it is quantized")),
)
BLOCK_AMAX = Knob(
    "block-amax",
    "which elements set a block's amax",
    {"all": "lets a NaN become its block's amax", "skips-nan": "passes over NaN when it finds a block's amax"},
    {
        "signed": Defect("signed-amax", "the block's amax is the largest value, not the largest magnitude"),
        "skips-first": Defect("partial-amax", "the block's amax misses its first element"),
        "skips-last": Defect("partial-amax", "the block's amax misses its last element"),
        "first-half": Defect("partial-amax", "the block's amax covers only its first half"),
    },
)
EPSILON = Knob("epsilon", "the floor under a block's amax", amax_floors("0", *EPSILONS), LARGE_EPSILONS)

EXPONENT_METHOD = Knob(
    "exponent-method",
    "how the scale's exponent is found",
    {
        "bits": "takes the scale's exponent from the bits of a float",
        "log2": "takes the scale's exponent from a float32 log2",
    },
)
EXPONENT_RULE = Knob(
    "exponent-rule",
    "how the scale's exponent is rounded",
    {"recipe": "rounds the scale's exponent as the recipe's rule says"},
    {
        "floor(b/Q)": Defect("exponent-rule", "the exponent of amax / {Q} is rounded down, so block maxima clip"),
        "nearest(b/Q)": Defect("exponent-rule", "the exponent of amax / {Q} is rounded to nearest, so maxima clip"),
        "floor(b/Q)+1": Defect("exponent-rule", "the exponent is raised even where amax / {Q} is a power of two"),
        "one-more": Defect("exponent-rule", "the scale is twice what the rule gives"),
        "one-less": Defect("exponent-rule", "the scale is half what the rule gives"),
    },
)
POWER_OF_TWO_CODE_SCALE = Knob(
    "code-scale",
    "the scale that codes are made with",
    CODES_UNDER_THE_STORED_SCALE,
    {"unrounded": UNROUNDED, "byte": _BYTE_AS_VALUE, "rcp~(byte)": _BYTE_AS_VALUE},
)
_NARROWED_SCALE = Defect("narrowed-scale", "the scale is rounded to {}")
FLOAT_SCALE_TYPE = Knob(
    "scale-type", "the precision of the scale", {"fp32": "keeps the scale in float32"}, in_16_bits(_NARROWED_SCALE)
)
_WHEN_STORED = in_16_bits(Defect("unrounded-scale", "codes are made with the exact scale, and it is stored as {}"))
STORED_SCALE_TYPE = replace(
    FLOAT_SCALE_TYPE,
    values={
        **FLOAT_SCALE_TYPE.values,
        "input": "rounds the scale to the input's dtype",
        "returned-as-bf16": "rounds the scale to bf16, and returns it in that dtype",
    },
    defects={**FLOAT_SCALE_TYPE.defects, **{f"{dtype}-when-stored": each for dtype, each in _WHEN_STORED.items()}},
)
MULTIPLIER_TYPE = Knob(
    "multiplier-type",
    "the precision of the multiplier",
    {"fp32": "keeps the multiplier that scales the elements in float32"},
    in_16_bits_or_as_input(Defect("narrowed-multiplier", "the multiplier that scales the elements is rounded to {}")),
)
_TWICE_ROUNDED = Defect("double-rounding", "the scaled value is rounded to {} before it is rounded to a code")
SCALED_TYPE = Knob(
    "scaled-type",
    "the precision of a scaled element",
    {"fp32": "keeps a scaled element in float32 until it is rounded to a code"},
    in_16_bits_or_as_input(_TWICE_ROUNDED),
)

OVERFLOW = Knob(
    "overflow",
    "values beyond the largest code",
    {"saturate": "gives the largest code to every value beyond it"},
    {
        "carry": Defect(
            "no-saturation", "values beyond the largest code turn into -0, NaN or Inf instead of saturating"
        ),
        "wrap": Defect("no-saturation", "values beyond the largest code wrap around instead of saturating"),
    },
)
NON_FINITE = Knob(
    "non-finite",
    "blocks that hold NaN or Inf",
    {
        "nan": "gives a block with NaN or Inf a NaN scale and zero codes",
        "arithmetic": "lets NaN and Inf run through its usual arithmetic",
    },
)


def dynamic(recipe: Recipe) -> bool:
    return not recipe.given


def _has_negative_zero(recipe: Recipe) -> bool:
    return isinstance(recipe.element, Minifloat) and recipe.element.has_negative_zero


_NO_NEGATIVE_ZERO = "gives every value that rounds to zero the code of +0"

# What `arithmetic.cast` reads.
CAST_KNOBS = (
    SCALED_TYPE,
    Knob(
        "rounding",
        "how an element is rounded",
        {"ties-even": TIE_RULES["ties-even"]},
        {
            "ties-away": Defect("tie-rule", "exact ties round away from zero, not to even"),
            "ties-toward-zero": Defect("tie-rule", "exact ties round toward zero, not to even"),
            "ties-up": Defect("tie-rule", "exact ties round toward +Inf, not to even"),
            "ties-down": Defect("tie-rule", "exact ties round toward -Inf, not to even"),
            "truncate": TRUNCATION,
            "carry-lost": Defect("lost-carry", "a value that rounds up to a power of two comes out half as large"),
            "flush-subnormals": Defect("subnormal-elements", "elements in the format's subnormal range become zero"),
        },
    ),
    OVERFLOW,
    Knob(
        "negative-zero",
        "the sign of a zero code",
        {
            "kept": "keeps the input's sign in a zero code",
            "dropped-if-exact": "gives an input of -0 the code of +0",
            "dropped": _NO_NEGATIVE_ZERO,
            "dropped-from-fp16-input": "gives an fp16 input of -0 the code of +0",
            "set-if-exact": "gives every input of zero the code of -0",
        },
        applies=_has_negative_zero,
    ),
    Knob(
        "negative-zero",
        "the sign of a zero code",
        {"dropped": _NO_NEGATIVE_ZERO},
        {"kept": Defect("negative-zero-is-nan", "a negative zero keeps its sign bit, which in this format is NaN")},
        lambda recipe: not _has_negative_zero(recipe),
    ),
)

NON_FINITE_KNOBS = (
    NON_FINITE.only(lambda recipe: recipe.two_level or not recipe.given),
    Knob(
        "nan-code",
        "the code of an element that scales to NaN",
        {
            "largest": "gives the largest code to an element that scales to NaN",
            **{str(code): f"gives the code {code} to an element that scales to NaN" for code in (*range(16), 127, 255)},
        },
        applies=lambda recipe: not recipe.element.nan_codes,
    ),
)
