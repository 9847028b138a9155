"""FP8 elements with a float32 scale per block or per tensor."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..spec import Recipe
from ..spec.formats import FLOAT32_MAX
from ..spec.grid import Blocks
from . import knobs
from .arithmetic import Encoded, cast, divide, load, mistaken_exponent, narrow, number, power_of_two
from .formulas import as_formulas
from .knobs import Defect, Dialect, Knob, dynamic


def _pow2(recipe: Recipe) -> bool:
    return recipe.pow2 and not recipe.given


def _not_pow2(recipe: Recipe) -> bool:
    return not recipe.pow2 and not recipe.given


_NARROW_LOGARITHM = Defect("exponent-rule", "the logarithm is taken in bf16, so some exponents are one too low")
_NARROW_CONSTANT = Defect("narrowed-scale", "amax is multiplied by a 1 / {Q} that is rounded to the input's dtype")

KNOBS = (
    knobs.INPUT,
    knobs.BLOCK_AMAX.only(dynamic),
    knobs.EPSILON.only(dynamic),
    Knob(
        "epsilon-type",
        "the precision of the floor under amax",
        {
            "fp32": "applies its floor under amax in float32",
            "fp64": "applies its floor under amax in float64, and does the first division in that too",
            "input": "rounds its floor under amax to the input's dtype",
        },
        applies=dynamic,
    ),
    Knob(
        "scale-order",
        "how a block's scale is computed",
        as_formulas("computes the scale as {}", ("1/(Q/b)", "b/Q", "b*(1/Q)", "1/(Q*(1/b))")),
        applies=dynamic,
    ),
    replace(knobs.EXPONENT_METHOD, defects={"log2-in-bf16": _NARROW_LOGARITHM}, applies=_pow2),
    knobs.EXPONENT_RULE.only(_pow2),
    Knob(
        "scale-floor",
        "the smallest scale",
        knobs.SCALE_FLOORS
        | {
            "1/229376": "keeps the scale at 1 / 229376 or more, whatever the format",
            "1/(512*Q)": "keeps the scale at 1 / (512 * {Q}) or more",
        },
        applies=dynamic,
    ),
    replace(
        knobs.STORED_SCALE_TYPE,
        defects={**knobs.STORED_SCALE_TYPE.defects, "T(b*T(1/Q))": _NARROW_CONSTANT},
        applies=_not_pow2,
    ),
    Knob(
        "zero-scale",
        "the scale of a block of zeros",
        knobs.ZERO_BLOCK_SCALES | {"0-with-largest-codes": "gives a block of zeros the scale 0 and the largest codes"},
        {"unguarded": Defect("zero-block", "a block of zeros is divided by its zero scale")},
        dynamic,
    ),
    Knob(
        "largest-multiplier",
        "what replaces a multiplier that overflows",
        {
            "input-max": "caps a tiny block's multiplier, {Q} / amax, at the input dtype's largest value or at 2^127",
            "fp32-max": "caps a tiny block's multiplier, {Q} / amax, at float32's largest value",
        },
        {"inf": knobs.UNDERFLOW},
        dynamic,
    ),
    knobs.POWER_OF_TWO_CODE_SCALE.only(_pow2),
    Knob("element-order", "how an element is scaled", knobs.ELEMENT_SCALINGS),
    knobs.MULTIPLIER_TYPE.only(lambda recipe: not recipe.pow2),
    Knob(
        "saturation",
        "where codes saturate",
        knobs.SATURATES_AT_THE_FORMAT | {"bound": "clamps to the recipe's bound, from -{Q} to {Q}"},
        applies=lambda recipe: recipe.target < recipe.element.largest,
    ),
    *knobs.CAST_KNOBS,
    *knobs.NON_FINITE_KNOBS,
)


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> Encoded:
    x, b = load(blocks, dialect)
    if blocks.scales is None:
        s, divisor, e = _dynamic_scales(b, blocks, recipe, dialect)
    else:
        s, divisor, e = blocks.scales, blocks.scales, blocks.scales.reciprocal()
    u = x / divisor if dialect["element-order"] == "x/s" else x * narrow(e, dialect.get("multiplier-type", "fp32"))
    if dialect.get("zero-scale") == "0-with-largest-codes":  # fminf passes over the NaN of 0/0.
        u = u.nan_to_num(math.inf, math.inf, -math.inf)
    if dialect.get("saturation") == "bound":
        u = u.clamp(-recipe.target, recipe.target)
    return Encoded(cast(u, recipe.minifloat, dialect, blocks.noise), s)


def _dynamic_scales(b: Tensor, blocks: Blocks, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor, Tensor]:
    """The scale that is stored, that which elements are divided by, and that which they are multiplied by."""
    dtype = blocks.dtype
    if recipe.per_tensor:
        b = narrow(blocks.amax, dialect["input"])
    b = _floored(b, dtype, dialect)
    cap = _largest_multiplier(dtype, dialect)
    s, e = _scale_and_multiplier(b, cap, recipe, dialect)
    zero = (b == 0) & (dialect["scale-floor"] == "0")
    scale_type = dialect.get("scale-type", "fp32")
    if scale_type == "T(b*T(1/Q))":
        s = (b * torch.full_like(b, 1 / recipe.target).to(dtype)).float()
        scale_type = "input"
    if scale_type in ("input", "returned-as-bf16"):
        rounded = narrow(s, knobs.rounded_to(scale_type, dtype))
        e = torch.where(rounded == s, e, rounded.reciprocal().clamp(max=cap))
        s = rounded
        zero = zero | (s == 0)
    if dialect["zero-scale"] in ("unguarded", "0-with-largest-codes"):
        divisor = s = torch.where(zero, 0, s)
        e = torch.where(zero, math.inf, e)
    else:
        stand_in = torch.finfo(dtype).eps if dialect["zero-scale"] == "input-epsilon" else float(dialect["zero-scale"])
        divisor = torch.where(zero | ((s == 0) & (cap < math.inf)), stand_in or 1, s)
        s = torch.where(zero, stand_in, s)
        e = torch.where(zero, 1 / (stand_in or 1), e)
    if dialect["element-order"] == "x*(1/s)":
        unguarded = dialect["zero-scale"] == "0-with-largest-codes"
        e = divisor.reciprocal().clamp(max=math.inf if unguarded else max(cap, FLOAT32_MAX))
    return narrow(s, knobs.rounded_when_stored(scale_type)), divisor, e


def _scale_and_multiplier(b: Tensor, cap: float, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor]:
    order = dialect["scale-order"]
    from_multiplier = order.startswith("1/")
    e = (b.reciprocal() * recipe.target if order == "1/(Q*(1/b))" else divide(recipe.target, b)).float()
    e = torch.where(e.isinf(), cap, e)
    quotient = (b * (1 / recipe.target) if order == "b*(1/Q)" else divide(b, recipe.target)).float()
    s = e.reciprocal() if from_multiplier else quotient
    if dialect["scale-floor"] != "0":
        by_target = dialect["scale-floor"] == "1/(512*Q)"  # No library has a Q below 224.
        floor = 1 / (512 * max(recipe.target, 224)) if by_target else number(dialect["scale-floor"])
        e = torch.where(s < floor, 1 / floor, e)
        s = s.clamp(min=floor)

    if recipe.pow2:
        exponent = -_floor_log2(e, dialect) if from_multiplier else _ceil_log2(s, dialect)
        if dialect["exponent-method"] == "log2-in-bf16":
            estimate = narrow(b.float() * narrow(torch.full_like(s, 1 / recipe.target), "bf16"), "bf16")
            exponent = narrow(estimate.log2(), "bf16").ceil().clamp(-200, 200).int()
        exponent = mistaken_exponent(exponent, quotient, dialect["exponent-rule"])
        s = power_of_two(exponent)
        if dialect["code-scale"] == "stored":
            e = power_of_two(-exponent).clamp(max=cap)
        elif dialect["code-scale"] != "unrounded":
            e = (exponent + 127).float().reciprocal()
    elif dialect["scale-type"] in ("bf16", "fp16"):
        e = narrow(e, dialect["scale-type"])
        s = e.reciprocal() if from_multiplier else narrow(s, dialect["scale-type"])
    return s, e


def _largest_multiplier(dtype: torch.dtype, dialect: Dialect) -> float:
    caps = {"input-max": max(torch.finfo(dtype).max, 2.0**127), "fp32-max": FLOAT32_MAX, "inf": math.inf}
    return caps[dialect["largest-multiplier"]]


def _floored(b: Tensor, dtype: torch.dtype, dialect: Dialect) -> Tensor:
    precision = {"fp32": torch.float32, "fp64": torch.float64, "input": dtype}[dialect["epsilon-type"]]
    epsilon = torch.tensor(number(dialect["epsilon"]), dtype=precision).item()
    return (b.double() if precision == torch.float64 else b).clamp(min=epsilon)


def _floor_log2(value: Tensor, dialect: Dialect) -> Tensor:
    if dialect["exponent-method"] == "log2":
        return value.log2().floor().clamp(-200, 200).int()
    return (value.view(torch.int32) >> 23) - 127


def _ceil_log2(value: Tensor, dialect: Dialect) -> Tensor:
    if dialect["exponent-method"] == "log2":
        return value.log2().ceil().clamp(-200, 200).int()
    return ((value.view(torch.int32) + (2**23 - 1)) >> 23) - 127
