"""Integers with a float32 scale per block, and under `rule=minmax` a zero point."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..spec import Recipe
from ..spec.formats import DTYPE_NAMES, FLOAT32_MAX
from ..spec.grid import Blocks
from . import knobs
from .arithmetic import Encoded, approximate_reciprocal, divide, load, narrow, number, round_steps
from .formulas import as_formulas
from .knobs import Defect, Dialect, Knob, dynamic

_CLIPPED = Defect("clipped-range", "a block of one sign clips: its range leaves out 0, and its zero point is clamped")
_TRUNCATED = Defect("zero-point-rounding", "the zero point is truncated, not rounded to nearest")


def _finds_zero_points(recipe: Recipe) -> bool:
    return recipe.has_zero_points and not recipe.given


KNOBS = (
    knobs.INPUT,
    knobs.BLOCK_AMAX.only(lambda recipe: not recipe.given and not recipe.has_zero_points),
    Knob(
        "range",
        "the range of a block whose values have one sign",
        {
            "with-zero": "widens a block's range to include zero",
            "as-is": "takes a block's range from its least value to its greatest, even if that leaves out zero",
        },
        {
            "as-is-unguarded": Defect("constant-block", "a block of one value has no range, and is divided by that"),
            "as-is-clamped": _CLIPPED,
        },
        _finds_zero_points,
    ),
    Knob(
        "range-type",
        "the precision of the range",
        {"fp32": "computes a block's range in float32", "input": "computes a block's range in the input's dtype"},
        applies=_finds_zero_points,
    ),
    knobs.EPSILON.only(dynamic),
    Knob(
        "scale-order",
        "how a block's scale is computed",
        as_formulas("computes the scale as {}", ("b/Q", "b*(1/Q)", "1/(Q/b)")),
        applies=dynamic,
    ),
    Knob(
        "scale-floor",
        "the smallest scale",
        knobs.SCALE_FLOORS
        | knobs.smallest_scales("1e-6", "1e-5")
        | {"input-tiny": "keeps the scale at the input dtype's smallest normal value or more"},
        applies=dynamic,
    ),
    knobs.STORED_SCALE_TYPE.only(dynamic),
    Knob(
        "zero-scale",
        "the scale of a block of zeros",
        knobs.ZERO_BLOCK_SCALES | {"unguarded": "gives a block of zeros the scale 0, and divides by it"},
        {"nan": Defect("zero-block", "a block of zeros gets a scale that is NaN")},
        dynamic,
    ),
    Knob(
        "zero-point",
        "how the zero point is computed",
        as_formulas(
            "computes the zero point as {}", ("round(L-m/s)", "L-round(m/s)", "L-round(T(m/s))", "round(T(L-T(m/s)))")
        ),
        {"truncate": _TRUNCATED, "L-trunc(m/s)": _TRUNCATED},
        _finds_zero_points,
    ),
    Knob(
        "largest-multiplier",
        "what replaces a multiplier that overflows",
        {
            "fp32-max": "caps a tiny block's multiplier, {Q} / {b}, at float32's largest value",
            "inf": "lets a tiny block's multiplier, {Q} / {b}, overflow to Inf",
            "0": "writes zeros for a block so tiny that its multiplier, {Q} / {b}, overflows",
        },
        applies=dynamic,
    ),
    Knob(
        "element-order",
        "how an element is scaled",
        knobs.ELEMENT_SCALINGS
        | {
            "x*(Q*(1/b))": "multiplies each element by {Q} * (1 / {b})",
            "x*(Q*rcp~(b))": "multiplies each element by {Q} * fast_reciprocal({b})",
        },
    ),
    Knob(
        "shift",
        "when the zero point is added",
        {"last": "adds the zero point after it rounds", "before-rounding": "adds the zero point before it rounds"},
        applies=lambda recipe: recipe.has_zero_points,
    ),
    knobs.MULTIPLIER_TYPE,
    knobs.SCALED_TYPE,
    Knob(
        "rounding",
        "how an element is rounded",
        knobs.TIE_RULES,
        {
            "truncate": knobs.TRUNCATION,
            "down": Defect("truncation", "elements are rounded down, not to nearest"),
            "add-half-and-truncate": Defect("truncation", "0.5 is added and the sum truncated, which fails below 0"),
        },
    ),
    replace(knobs.OVERFLOW, defects={"wrap": knobs.OVERFLOW.defects["wrap"]}),
    Knob(
        "saturation",
        "where codes saturate",
        knobs.SATURATES_AT_THE_FORMAT | {"bound": "clamps to a symmetric range, and so never uses the lowest code"},
        applies=lambda recipe: not recipe.has_zero_points,
    ),
    knobs.NON_FINITE.only(dynamic),
    Knob(
        "nan-code",
        "the code of an element that scales to NaN",
        {
            "0": "gives the code 0 to an element that scales to NaN",
            "lowest": "gives the lowest code to an element that scales to NaN",
            "largest": "gives the largest code to an element that scales to NaN",
        },
    ),
)


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> Encoded:
    x, width = load(blocks, dialect)
    if blocks.scales is not None:
        s = blocks.scales
        z = None if blocks.zero_points is None else blocks.zero_points.float()
        u = x / s if dialect["element-order"] == "x/s" else x * narrow(s.reciprocal(), dialect["multiplier-type"])
        return Encoded(_codes(u, z, recipe, dialect), s, None if z is None else z.int())
    least = None
    if recipe.has_zero_points:
        least, width = _range(blocks, x, dialect)
    elif recipe.per_tensor:
        width = narrow(blocks.amax, dialect["input"])
    width = width.clamp(min=number(dialect["epsilon"]))
    dtype = blocks.dtype
    s, e = _scale_and_multiplier(width, dtype, recipe, dialect)
    stored, divisor, e = _guarded(s, e, dtype, dialect)
    z = None if least is None else _zero_points(least, s, divisor, dtype, recipe, dialect)
    if dialect["element-order"] == "x/s":
        u = x / divisor
    else:
        e = divisor.reciprocal() if dialect["element-order"] == "x*(1/s)" else e
        cap = {"fp32-max": FLOAT32_MAX, "inf": math.inf, "0": 0.0}[dialect["largest-multiplier"]]
        u = x * narrow(torch.where(e.isinf(), cap, e), dialect["multiplier-type"])
    return Encoded(_codes(u, z, recipe, dialect), stored, None if z is None else _as_int32(z))


def _range(blocks: Blocks, x: Tensor, dialect: Dialect) -> tuple[Tensor, Tensor]:
    """Where each block's range starts, and its width."""
    least, greatest = torch.aminmax(x, dim=1, keepdim=True)
    if blocks.least is not None and blocks.greatest is not None:
        least, greatest = blocks.least, blocks.greatest
    if dialect["range"] in ("with-zero", "as-is"):
        # A range that is narrow beside its values would need a zero point that float32 cannot hold.
        widened = (dialect["range"] == "with-zero") | (greatest - least <= greatest.abs() * 2.0**-12)
        least = torch.where(widened, least.clamp(max=0), least)
        greatest = torch.where(widened, greatest.clamp(min=0), greatest)
    width = greatest - least
    return least, width.to(blocks.dtype).float() if dialect["range-type"] == "input" else width


def _scale_and_multiplier(width: Tensor, dtype: torch.dtype, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor]:
    target = recipe.target
    reciprocals = {"x*(Q*(1/b))": torch.reciprocal, "x*(Q*rcp~(b))": approximate_reciprocal}
    reciprocal = reciprocals.get(dialect["element-order"])
    e = reciprocal(width) * target if reciprocal else divide(target, width)
    s = width * (1 / target) if dialect["scale-order"] == "b*(1/Q)" else divide(width, target)
    if dialect["scale-order"] == "1/(Q/b)":
        s = divide(target, width).reciprocal()
    unrounded = s
    floor = torch.finfo(dtype).tiny if dialect["scale-floor"] == "input-tiny" else number(dialect["scale-floor"])
    s = narrow(s.clamp(min=floor), knobs.rounded_to(dialect["scale-type"], dtype))
    return s, torch.where(s == unrounded, e, s.reciprocal())


def _guarded(s: Tensor, e: Tensor, dtype: torch.dtype, dialect: Dialect) -> tuple[Tensor, Tensor, Tensor]:
    """The scale that is stored, that which elements are divided by, and that which they are multiplied by."""
    stored = narrow(s, knobs.rounded_when_stored(dialect["scale-type"]))
    if dialect["zero-scale"] == "unguarded":
        return stored, s, e
    zero = s == 0
    stand_in = torch.finfo(dtype).eps if dialect["zero-scale"] == "input-epsilon" else float(dialect["zero-scale"])
    divisor = stand_in or 1
    return torch.where(zero, stand_in, stored), torch.where(zero, divisor, s), torch.where(zero, 1 / divisor, e)


def _zero_points(
    least: Tensor, s: Tensor, divisor: Tensor, dtype: torch.dtype, recipe: Recipe, dialect: Dialect
) -> Tensor:
    lowest = recipe.element.levels[0]
    # T is that of code whose scale is in the input's dtype.
    precision = DTYPE_NAMES[dtype] if dialect["scale-type"] == "input" else "fp32"
    match dialect["zero-point"]:
        case "round(T(L-T(m/s)))":  # It comes before the guard against a zero scale.
            z = narrow(lowest - narrow(least / s, precision), precision).round()
        case "L-round(T(m/s))":
            z = lowest - narrow(least / divisor, precision).round()
        case "L-round(m/s)":
            z = lowest - (least / divisor).round()
        case "L-trunc(m/s)":
            z = lowest - (least / divisor).trunc()
        case "truncate":
            z = (lowest - least / divisor).trunc()
        case _:
            z = (lowest - least / divisor).round()
    if dialect["range"] in ("with-zero", "as-is-clamped"):
        z = z.clamp(lowest, recipe.element.largest)
    return z.nan_to_num(0, math.inf, -math.inf)


def _as_int32(z: Tensor) -> Tensor:
    return z.double().clamp(-(2**31), 2**31 - 1).int()


def _codes(u: Tensor, z: Tensor | None, recipe: Recipe, dialect: Dialect) -> Tensor:
    largest = recipe.element.largest
    lowest = -largest if dialect.get("saturation") == "bound" else recipe.element.levels[0]
    u = narrow(u, dialect["scaled-type"])
    if z is not None and dialect["shift"] == "before-rounding":
        u = narrow(u + z, dialect["scaled-type"])
    q = _rounded(u, dialect["rounding"])
    if z is not None and dialect["shift"] == "last":
        # Without a guard both may be infinite. A GPU's casts to int32 then saturate, and their sum wraps.
        q = (_as_int32(q.nan_to_num(0)) + _as_int32(z)).float() if dialect.get("range") == "as-is-unguarded" else q + z
    if dialect["overflow"] == "wrap":
        q = (q - recipe.element.levels[0]) % len(recipe.element.levels) + recipe.element.levels[0]
    undefined = {"0": 0.0, "lowest": lowest, "largest": largest}[dialect["nan-code"]]
    return q.clamp_(lowest, largest).nan_to_num_(undefined).to(torch.int8).view(torch.uint8)


def _rounded(u: Tensor, rounding: str) -> Tensor:
    if rounding == "ties-even":
        return u.round()
    if rounding == "down":
        return u.floor()
    if rounding == "add-half-and-truncate":
        return (u + 0.5).trunc()
    return round_steps(u.abs(), u, rounding).copysign(u)
