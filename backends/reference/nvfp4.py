"""NVFP4: E2M1 elements, an E4M3 scale per block, and a float32 scale per tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..spec.formats import E2M1, E4M3, FLOAT32_MAX
from ..spec.grid import Blocks
from ..spec.recipes import Recipe
from .arithmetic import approximate_reciprocal, cast, divide, encode, flush, load, narrow, number
from .dialects import Dialect
from .summation import block_error


@dataclass(frozen=True)
class TensorScale:
    A: Tensor
    G: Tensor
    D: Tensor
    N: float
    flushes: bool

    def step(self, result: Tensor) -> Tensor:
        """An intermediate result. Under fast math, a subnormal one becomes zero."""
        return flush(result) if self.flushes else result


_SCALE_ORDERS: dict[str, Callable[[Tensor, float, TensorScale], Tensor]] = {
    "(b/Q)*G": lambda b, q, t: t.step(divide(b, q)) * t.G,
    "b*(G*(1/Q))": lambda b, q, t: b * (t.G * (1 / q)),
    "G*(b*(1/Q))": lambda b, q, t: t.G * t.step(b * (1 / q)),
    "(b/Q)/D": lambda b, q, t: t.step(divide(b, q)) / t.D,
    "(b*(1/Q))/D": lambda b, q, t: t.step(b * (1 / q)) / t.D,
    "b/(Q*D)": lambda b, q, t: b / (q * t.D),
    "(b*G)/Q": lambda b, q, t: divide(b * t.G, q),
    "b*(G/Q)": lambda b, q, t: b * divide(t.G, q),
    "(b/A)*(N/Q)": lambda b, q, t: b / t.A * (t.N / q),
}

_MULTIPLIERS: dict[str, Callable[[Tensor, TensorScale], Tensor]] = {
    "x*(1/(s*(1/G)))": lambda s, t: t.step(s * t.step(t.G.reciprocal())).reciprocal(),
    "x*((1/D)/s)": lambda s, t: t.D.reciprocal() / s,
    "x*(G/s)": lambda s, t: t.G / s,
    "x*(1/(s*D))": lambda s, t: (s * t.D).reciprocal(),
    "x*(1/(s/G))": lambda s, t: (s / t.G).reciprocal(),
    "x*rcp~(s*rcp~(G))": lambda s, t: approximate_reciprocal(s * approximate_reciprocal(t.G)),
}

_QUOTIENTS: dict[str, Callable[[Tensor, Tensor, TensorScale], Tensor]] = {
    "x/(s*D)": lambda x, s, t: x / (s * t.D),
    "x/(s/G)": lambda x, s, t: x / (s / t.G),
    "(x*G)/s": lambda x, s, t: x * t.G / s,
    "x/(s*(1/G))": lambda x, s, t: x / t.step(s * t.step(t.G.reciprocal())),
    "(x/D)/s": lambda x, s, t: x / t.D / s,
}

_DIFFERENCES: dict[str, Callable[[Tensor, Tensor, Tensor, TensorScale], Tensor]] = {
    "(q*s)*(1/G)": lambda x, q, s, t: q * s * t.step(t.G.reciprocal()) - x,
    "((q*s)*A)/N": lambda x, q, s, t: q * s * t.A / torch.full_like(t.A, t.N) - x,
    "(q*s)*D": lambda x, q, s, t: q * s * t.D - x,
    "(q*s)/G": lambda x, q, s, t: q * s / t.G - x,
    "q*(s*D)": lambda x, q, s, t: q * (s * t.D) - x,
    "x*G": lambda x, q, s, t: q * s - x * t.G,
    "(q*s)*rcp~(G)": lambda x, q, s, t: q * s * approximate_reciprocal(t.G) - x,
}


def quantize(blocks: Blocks, recipe: Recipe, dialect: Dialect) -> tuple[Tensor, Tensor]:
    x, b = load(blocks, dialect)
    b = b.clamp(min=number(dialect["epsilon"]))
    tensor = _tensor_scale(narrow(blocks.amax, dialect["input"]), recipe.numerator, dialect)
    ideal = _SCALE_ORDERS[dialect["scale-order"]](b, recipe.target, tensor)
    six = _candidate(x, b, ideal, tensor, dialect)
    if not recipe.four_over_six:
        return six
    wider = ideal * 1.5 if dialect["four-scale"] == "1.5*t" else _SCALE_ORDERS[dialect["scale-order"]](b, 4.0, tensor)
    four = _candidate(x, b, wider, tensor, dialect)

    def error(codes: Tensor, scales: Tensor) -> Tensor:
        # A code that overflowed into the sign bit was still measured as the 8 that it was rounded to.
        q = E2M1.decode(codes)
        if dialect["overflow"] == "carry":
            q = torch.where((codes == 8) & (x.abs() * tensor.G > 4 * E4M3.decode(scales)), 8 * x.sign(), q)
        difference = _DIFFERENCES[dialect["reconstruction"]](x, q, E4M3.decode(scales), tensor)
        return narrow(block_error(difference, recipe, blocks.x.dtype, dialect), dialect["error-type"])

    error6, error4 = error(*six), error(*four)
    takes_four = {
        "ties-6": error4 < error6,
        "ties-4": error4 <= error6,
        "worse": error4 > error6,
        "always-6": torch.zeros_like(error4, dtype=torch.bool),
        "always-4": torch.ones_like(error4, dtype=torch.bool),
    }[dialect["selection"]][:, None]
    return torch.where(takes_four, four[0], six[0]), torch.where(takes_four, four[1], six[1])


def _tensor_scale(amax: Tensor, numerator: float, dialect: Dialect) -> TensorScale:
    guard = dialect["tensor-guard"]
    if guard != "none":
        amax = torch.where(amax == 0, numerator, amax)
    if dialect["tensor-scale"] == "N*(1/A)":
        encode, decode = amax.reciprocal() * numerator, amax * (1 / numerator)
    else:
        encode, decode = divide(numerator, amax), divide(amax, numerator)
    encode, decode = narrow(encode, dialect["tensor-scale"]), narrow(decode, dialect["tensor-scale"])
    if guard == "finite":
        encode, decode = torch.where(encode == 0, 1, encode.clamp(max=FLOAT32_MAX)), decode.clamp(min=2.0**-149)
    flushes = dialect["subnormal-steps"] == "flushed"
    return TensorScale(amax, encode, flush(decode) if flushes else decode, numerator, flushes)


def _candidate(x: Tensor, b: Tensor, ideal: Tensor, tensor: TensorScale, dialect: Dialect) -> tuple[Tensor, Tensor]:
    ideal = narrow(ideal, dialect["scale-type"]).clamp(min=number(dialect["scale-floor"]))
    scales = encode(ideal, E4M3, dialect["scale-rounding"], dialect["scale-overflow"])
    match dialect["zero-scale"]:
        case "1-if-b=0":
            scales = torch.where(b == 0, 0x38, scales)
        case "G":
            scales = torch.where(b == 0, encode(tensor.G, E4M3, overflow="carry"), scales)
        case "1" | "0.125" as value:
            scales = torch.where(scales == 0, E4M3.values.index(float(value)), scales)

    s = ideal if dialect["code-scale"] == "unrounded" else E4M3.decode(scales)
    if dialect["code-scale"] == "subnormal-as-normal":
        s = torch.where((scales > 0) & (scales < 8), 2.0**-7 + s / 2, s)
    return cast(_scaled(x, b, s, tensor, dialect), E2M1, dialect), scales


def _scaled(x: Tensor, b: Tensor, s: Tensor, tensor: TensorScale, dialect: Dialect) -> Tensor:
    order = dialect["element-order"]
    under_zero, _, zero_blocks_apart = dialect["zero-scale-codes"].partition("-if-")
    stand_in = {"saturated": FLOAT32_MAX, "unscaled": 1.0, "unguarded": math.inf}.get(under_zero, 0.0)
    if order in _QUOTIENTS:
        u = torch.where(s == 0, x * stand_in, _QUOTIENTS[order](x, s, tensor))
    else:
        multiplier = narrow(_MULTIPLIERS[order](s, tensor), dialect["multiplier-type"])
        if dialect["tensor-guard"] in ("finite", "capped-multiplier") and "rcp~" not in order:
            multiplier = multiplier.clamp(max=FLOAT32_MAX)
        u = x * torch.where(s == 0, stand_in, multiplier)
    if under_zero == "zero":
        u.view(torch.int32).bitwise_and_(-(s != 0).int())
    return torch.where(b == 0, 0.0, u) if zero_blocks_apart else u
