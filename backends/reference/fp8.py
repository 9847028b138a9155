"""FP8 elements with a float32 scale per block or per tensor."""

import math

import torch
from torch import Tensor

from ..spec.formats import FLOAT32_MAX
from ..spec.grid import Blocks
from ..spec.recipes import Recipe
from .arithmetic import cast, divide, load, narrow, number, power_of_two, slipped_exponent
from .dialects import Dialect


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor]:
    x, b = load(blocks, dialect)
    b = _floored(narrow(blocks.amax, dialect["input"]) if recipe.per_tensor else b, blocks.x.dtype, dialect)
    order = dialect["scale-order"]
    largest = {"input-max": max(torch.finfo(blocks.x.dtype).max, 2.0**127), "fp32-max": FLOAT32_MAX, "inf": math.inf}
    cap = largest[dialect["largest-multiplier"]]

    e = (b.reciprocal() * recipe.target if order == "1/(Q*(1/b))" else divide(recipe.target, b)).float()
    e = torch.where(e.isinf(), cap, e)
    quotient = (b * (1 / recipe.target) if order == "b*(1/Q)" else divide(b, recipe.target)).float()
    s = e.reciprocal() if order.startswith("1/") else quotient
    if dialect["scale-floor"] != "0":
        floor = number(dialect["scale-floor"])
        e, s = torch.where(s < floor, 1 / floor, e), s.clamp(min=floor)
    if recipe.pow2:
        unrounded = e
        exponent = -_floor_log2(e, dialect) if order.startswith("1/") else _ceil_log2(s, dialect)
        exponent = slipped_exponent(exponent, quotient, dialect["exponent-rule"])
        s, e = power_of_two(exponent), power_of_two(-exponent).clamp(max=cap)
        if dialect["code-scale"] != "stored":
            e = unrounded if dialect["code-scale"] == "unrounded" else (exponent + 127).float().reciprocal()
    elif dialect["scale-type"] != "fp32":
        e = narrow(e, dialect["scale-type"])
        s = e.reciprocal() if order.startswith("1/") else narrow(s, dialect["scale-type"])

    zero = (b == 0) & (dialect["scale-floor"] == "0")
    if dialect["zero-scale"] == "unguarded":
        s, e = torch.where(zero, 0, s), torch.where(zero, math.inf, e)
        divisor = s
    else:
        divisor = torch.where(zero | ((s == 0) & (cap < math.inf)), 1, s)
        s, e = torch.where(zero, float(dialect["zero-scale"]), s), torch.where(zero, 1, e)
    if dialect["element-order"] == "x*(1/s)":
        e = divisor.reciprocal().clamp(max=max(cap, FLOAT32_MAX))
    u = x / divisor if dialect["element-order"] == "x/s" else x * narrow(e, dialect.get("multiplier-type", "fp32"))
    return cast(u, recipe.minifloat, dialect), s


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
