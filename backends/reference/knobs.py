"""Knobs: the choices that the reference can be told to make differently. These are the ones that schemes share.

A knob's `values` are choices that correct kernels make. Its `defects` are common mistakes, kept so that a report can
show a cause by reproducing it. A knob's name is a cause id, an option of `reference` and a key in recordings.

In formulas, A is the tensor's amax, b the block's, Q the value that b is scaled towards, N = Q * bound, G = N/A,
D = A/N, s the stored scale, e = Q/b and x an element. Each operation rounds to float32, in bracket order. rcp~ is the
GPU's approximate reciprocal, and T rounds to the input's dtype. With zero points, b is the block's range, m its
least value and L the lowest code.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..spec import Recipe
from ..spec.formats import DTYPE_NAMES, Minifloat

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
    values: tuple[str, ...]
    """Default first."""
    defects: Mapping[str, Defect] = field(default_factory=dict)
    applies: Callable[[Recipe], bool] = lambda _: True

    @property
    def choices(self) -> tuple[str, ...]:
        return (*self.values, *self.defects)

    def only(self, applies: Callable[[Recipe], bool]) -> "Knob":
        return replace(self, applies=applies)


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


SCALE_FLOORS = ("0", "2^-126", "1e-12", "1e-10", "1e-8", "2^-23")
TRUNCATION = Defect("truncation", "elements are truncated toward zero, not rounded to nearest")
EPSILONS = ("1e-38", "1e-30", "1e-20", "1e-12", "1e-10", "1e-8", "1e-6", "1e-5", "1e-4")
LARGE_EPSILONS = {
    value: Defect("large-epsilon", f"the block's amax is floored at {value}, which crushes ordinary small blocks")
    for value in ("1e-3", "1e-2")
}
UNDERFLOW = Defect("scale-underflow", "the scale of a tiny block underflows, and its reciprocal is infinite")
UNROUNDED = Defect("unrounded-scale", "codes are made with the scale before rounding, not with the stored one")
_BYTE_AS_VALUE = Defect("scale-byte-as-value", "elements are divided by the exponent byte, not by the scale it encodes")

INPUT = Knob(
    "input",
    "what is done to the input first",
    ("exact", "flush-subnormals"),
    in_16_bits(Defect("narrowed-input", "the input is rounded to {} before it is quantized")),
)
BLOCK_AMAX = Knob(
    "block-amax",
    "which elements set a block's amax",
    ("all", "skips-nan"),
    {
        "signed": Defect("signed-amax", "the block's amax is the largest value, not the largest magnitude"),
        "skips-first": Defect("partial-amax", "the block's amax misses its first element"),
        "skips-last": Defect("partial-amax", "the block's amax misses its last element"),
        "first-half": Defect("partial-amax", "the block's amax covers only its first half"),
    },
)
EPSILON = Knob("epsilon", "floor under a block's amax", ("0", *EPSILONS), LARGE_EPSILONS)

EXPONENT_METHOD = Knob("exponent-method", "how the scale's exponent is found", ("bits", "log2"))
EXPONENT_RULE = Knob(
    "exponent-rule",
    "rounding of the scale's exponent",
    ("recipe",),
    {
        "floor(b/Q)": Defect("exponent-rule", "the exponent of amax/Q is rounded down, so block maxima clip"),
        "nearest(b/Q)": Defect("exponent-rule", "the exponent of amax/Q is rounded to nearest, so block maxima clip"),
        "floor(b/Q)+1": Defect("exponent-rule", "the exponent is raised even where amax/Q is a power of two"),
        "one-more": Defect("exponent-rule", "the scale is twice what the rule gives"),
        "one-less": Defect("exponent-rule", "the scale is half what the rule gives"),
    },
)
POWER_OF_TWO_CODE_SCALE = Knob(
    "code-scale",
    "the scale that codes are made with",
    ("stored",),
    {"unrounded": UNROUNDED, "byte": _BYTE_AS_VALUE, "rcp~(byte)": _BYTE_AS_VALUE},
)
_NARROWED_SCALE = Defect("narrowed-scale", "the scale is rounded to {}")
FLOAT_SCALE_TYPE = Knob("scale-type", "precision of the scale", ("fp32",), in_16_bits(_NARROWED_SCALE))
_WHEN_STORED = in_16_bits(Defect("unrounded-scale", "codes are made with the exact scale, and it is stored as {}"))
STORED_SCALE_TYPE = replace(
    FLOAT_SCALE_TYPE,
    values=("fp32", "input", "returned-as-bf16"),
    defects={**FLOAT_SCALE_TYPE.defects, **{f"{dtype}-when-stored": each for dtype, each in _WHEN_STORED.items()}},
)
MULTIPLIER_TYPE = Knob(
    "multiplier-type",
    "precision of the multiplier",
    ("fp32",),
    in_16_bits_or_as_input(Defect("narrowed-multiplier", "the multiplier that scales the elements is rounded to {}")),
)
_TWICE_ROUNDED = Defect("double-rounding", "the scaled value is rounded to {} before it is rounded to a code")
SCALED_TYPE = Knob("scaled-type", "precision of the scaled element", ("fp32",), in_16_bits_or_as_input(_TWICE_ROUNDED))

OVERFLOW = Knob(
    "overflow",
    "values beyond the largest code",
    ("saturate",),
    {
        "carry": Defect("no-saturation", "values beyond the largest code turn into -0, NaN or Inf, and must saturate"),
        "wrap": Defect("no-saturation", "values beyond the largest code wrap around to small ones, and must saturate"),
    },
)
NON_FINITE = Knob("non-finite", "blocks that share a scale with NaN or Inf", ("nan", "arithmetic"))


def dynamic(recipe: Recipe) -> bool:
    return not recipe.given


def _has_negative_zero(recipe: Recipe) -> bool:
    return isinstance(recipe.element, Minifloat) and recipe.element.has_negative_zero


# What `arithmetic.cast` reads.
CAST_KNOBS = (
    SCALED_TYPE,
    Knob(
        "rounding",
        "rounding of elements",
        ("ties-even",),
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
        "sign of a zero code",
        ("kept", "dropped-if-exact", "dropped", "dropped-from-fp16-input", "set-if-exact"),
        applies=_has_negative_zero,
    ),
    Knob(
        "negative-zero",
        "sign of a zero code",
        ("dropped",),
        {"kept": Defect("negative-zero-is-nan", "a negative zero keeps its sign bit, which in this format is NaN")},
        lambda recipe: not _has_negative_zero(recipe),
    ),
)

NON_FINITE_KNOBS = (
    NON_FINITE.only(lambda recipe: recipe.two_level or not recipe.given),
    Knob(
        "nan-code",
        "code of a NaN quotient",
        ("largest", *map(str, range(16)), "127", "255"),
        applies=lambda recipe: not recipe.element.nan_codes,
    ),
)
