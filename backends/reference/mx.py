"""MX formats: a power-of-two E8M0 scale for each 32 elements."""

from dataclasses import replace

import torch
from torch import Tensor

from ..spec import Recipe
from ..spec.grid import Blocks
from . import knobs
from .arithmetic import Encoded, approximate_reciprocal, cast, divide, load, mistaken_exponent, number, power_of_two
from .formulas import spelt_out
from .knobs import Defect, Dialect, Knob

_MANTISSA = 2**23 - 1
_QUOTIENTS = ("b/Q", "b*(1/Q)")
_WRAP = Defect("exponent-wrap", "a tiny block's exponent wraps around to a huge one, and must stop at byte 0")

KNOBS = (
    knobs.INPUT,
    knobs.BLOCK_AMAX,
    knobs.EPSILON,
    replace(
        knobs.EXPONENT_METHOD,
        values={
            "bits": "takes the scale's exponent from the bits of amax, with no division",
            **{
                f"bits({each})": f"takes the scale's exponent from the bits of {spelt_out(each)}" for each in _QUOTIENTS
            },
            **{f"log2({each})": f"takes the scale's exponent from log2({spelt_out(each)})" for each in _QUOTIENTS},
        },
        applies=lambda recipe: recipe["rule"] == "rceil",
    ),
    knobs.EXPONENT_METHOD.only(lambda recipe: recipe["rule"] in ("floor", "ceil")),
    Knob(
        "even-threshold",
        "where amax starts to round up",
        {
            "element": "rounds amax to the element format's mantissa before it takes the exponent",
            "1.75": "rounds amax up from a mantissa of 1.75, whatever the element format",
        },
        applies=lambda recipe: recipe["rule"] == "even",
    ),
    knobs.EXPONENT_RULE,
    Knob(
        "scale-type",
        "the precision of the scale",
        {"fp32": "keeps amax / {Q} in float32 until it takes the exponent"},
        {"T(b/Q)": Defect("narrowed-scale", "amax / {Q} is rounded to the input's dtype before its exponent is taken")},
        lambda recipe: recipe["rule"] == "rceil",
    ),
    Knob(
        "exponent-underflow",
        "an exponent below the smallest",
        {"clamp": "stops a tiny block's exponent at scale byte 0"},
        {"wrap": _WRAP},
    ),
    Knob(
        "scale-floor",
        "the smallest scale",
        {
            "0": "uses scale bytes down to 0, which is 2^-127",
            "2^-126": "never uses scale byte 0",
            "2^-126-if-b>0": "uses scale byte 0 only for a block of zeros",
        },
    ),
    Knob(
        "zero-scale",
        "the scale of a block of zeros",
        {"rule": "gives a block of zeros its smallest scale", "1": knobs.ZERO_BLOCK_SCALES["1"]},
        {"1-if-fp16-subnormal": Defect("scale-underflow", "an amax that is subnormal in fp16 is taken for zero")},
    ),
    Knob(
        "byte-0-multiplier",
        "the multiplier under scale byte 0",
        {
            "2^127": "multiplies the elements by 2^127 under scale byte 0",
            "1": "leaves the elements unscaled under scale byte 0, so that they become zeros",
            "0": "multiplies the elements by 0 under scale byte 0",
        },
        {
            "2^126": Defect("byte-0-scale", "blocks with scale byte 0 are divided by 2^-126, not by the stored 2^-127"),
            "inf-if-b>0": knobs.UNDERFLOW,
            "inf": Defect("zero-block", "scale byte 0 is read as 0.0, and zero or tiny blocks are divided by it"),
        },
    ),
    knobs.POWER_OF_TWO_CODE_SCALE,
    Knob(
        "saturation",
        "where codes saturate",
        knobs.SATURATES_AT_THE_FORMAT | {"fp32-max": "clamps to the last code that still decodes to a finite float32"},
    ),
    *knobs.CAST_KNOBS,
    *knobs.NON_FINITE_KNOBS,
)


def _carry(recipe: Recipe) -> int:
    """What to add to amax's float32 bits so that its exponent field, less the element's, is the scale's."""
    element = recipe.minifloat
    largest_mantissa = int((element.largest / 2.0**element.max_exponent - 1) * 2**23)
    half_step = 2 ** (22 - element.mantissa_bits)
    return {"floor": 0, "ceil": _MANTISSA, "rceil": _MANTISSA - largest_mantissa, "even": half_step}[recipe["rule"]]


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> Encoded:
    x, b = load(blocks, dialect)
    b = b.clamp(min=number(dialect["epsilon"]))
    by_reciprocal = "b*(1/Q)" in dialect.get("exponent-method", "")
    quotient = b * (1 / recipe.target) if by_reciprocal else divide(b, recipe.target)
    if dialect.get("scale-type") == "T(b/Q)":
        quotient = quotient.to(blocks.dtype).float()
    exponent = mistaken_exponent(_exponent(b, quotient, recipe, dialect), quotient, dialect["exponent-rule"])
    scales = (exponent + 127).clamp(0, 254).to(torch.uint8)
    if dialect["exponent-underflow"] == "wrap":
        scales = torch.where((exponent < -127) & (b > 0), (exponent + 127).to(torch.uint8), scales)
    if dialect["scale-floor"] != "0":
        scales = torch.maximum(scales, ((quotient > 0) | (dialect["scale-floor"] == "2^-126")).view(torch.uint8))
    if dialect["zero-scale"] == "1":
        scales = torch.where(b == 0, 127, scales)
    elif dialect["zero-scale"] == "1-if-fp16-subnormal" and blocks.dtype == torch.float16:
        # Rounding its bits gives the smallest normal value, or else zero.
        rounded_up = 127 - 14 - recipe.minifloat.max_exponent
        scales = torch.where(b < 0.75 * 2.0**-14, 127, torch.where(b < 2.0**-14, rounded_up, scales))
    scales = torch.where(b.isnan(), 255, scales)

    if dialect["code-scale"] == "stored":
        value, _, unless_zero = dialect["byte-0-multiplier"].partition("-if-")
        special = (scales == 0) & (b > 0) if unless_zero else scales == 0
        u = x * torch.where(special, number(value), power_of_two(127 - scales.int()))
        if dialect.get("scale-type") == "T(b/Q)":  # A quotient that has underflowed is not divided by.
            u = torch.where(quotient == 0, x, u)
    elif dialect["code-scale"] == "rcp~(byte)":
        u = x * approximate_reciprocal(scales.float())
    else:
        u = x / (scales.float() if dialect["code-scale"] == "byte" else torch.where(b == 0, 1, quotient))
    if dialect["saturation"] == "fp32-max":
        limit = _largest_finite_level(scales, recipe)
        u = u.clamp(-limit, limit)
    return Encoded(cast(u, recipe.minifloat, dialect, blocks.noise), scales)


def _largest_finite_level(scales: Tensor, recipe: Recipe) -> Tensor:
    """Under each scale, the largest element value that still decodes to a float32."""
    levels = torch.tensor(recipe.element.levels, device=scales.device)
    finite = (levels * power_of_two(scales.int().clamp(max=254) - 127)).isfinite()
    return torch.where(finite, levels, 0).amax(dim=1, keepdim=True)


def _exponent(b: Tensor, quotient: Tensor, recipe: Recipe, dialect: Dialect) -> Tensor:
    method = dialect.get("exponent-method", "bits")
    if method == "bits":
        added = 2**21 if dialect.get("even-threshold") == "1.75" else _carry(recipe)
        return ((b.view(torch.int32) + added) >> 23) - 127 - recipe.minifloat.max_exponent
    if method == "log2":
        rounded = b.log2().floor() if recipe["rule"] == "floor" else b.log2().ceil()
        return rounded.clamp(-200, 200).int() - recipe.minifloat.max_exponent
    if method.startswith("log2"):
        return quotient.log2().ceil().clamp(-200, 200).int()
    return torch.where(quotient <= 2.0**-127, -127, ((quotient.view(torch.int32) + _MANTISSA) >> 23) - 127)
