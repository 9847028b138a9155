"""Float32 steps that give the same bits on every device, shared by the reference's schemes."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch

from ..machine.hardware import capability
from ..spec.formats import FLOAT32_TINY, INPUT_DTYPES, Minifloat
from ..spec.grid import Blocks
from .knobs import Dialect


class Encoded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None


def number(text: str) -> float:
    """A knob's value as a number: `2^-9`, `1e-4`, `1/229376` or `inf`."""
    if text.startswith("1/"):
        return 1 / float(text[2:])
    return 2.0 ** int(text[2:]) if text.startswith("2^") else float(text)


def divide(top: torch.Tensor | float, bottom: torch.Tensor | float) -> torch.Tensor:
    """True division. With a Python number on either side, torch may multiply by a reciprocal instead."""
    if not isinstance(top, torch.Tensor):
        assert isinstance(bottom, torch.Tensor)
        top = torch.full_like(bottom, top)
    return top / (bottom if isinstance(bottom, torch.Tensor) else torch.full_like(top, bottom))


class NeedsGpu(NotImplementedError):
    """A dialect that only a GPU can compute. The `reference` backend declines with it."""


def approximate_reciprocal(x: torch.Tensor) -> torch.Tensor:
    """The GPU's rcp.approx.ftz. Its bits are not specified, so only a GPU can compute it."""
    if not capability():
        raise NeedsGpu("the approximate reciprocal rcp~ needs an NVIDIA GPU")
    return _rcp_kernel()(x.cuda()).to(x.device)


@cache
def _rcp_kernel() -> Any:
    from torch.cuda import jiterator

    body = 'float r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(float(x))); return r;'
    return jiterator._create_jit_fn(f"template <typename T> T samebits_rcp(T x) {{ {body} }}")


def narrow(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """Round through `bf16` or `fp16`. Any other name leaves the values alone."""
    return x.to(INPUT_DTYPES[dtype]).float() if dtype in ("bf16", "fp16") else x


def flush(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < FLOAT32_TINY, x * 0, x)


def flushed(x: torch.Tensor, dialect: Dialect) -> torch.Tensor:
    """Subnormals as zeros, if the dialect is that of a fast-math kernel."""
    return flush(x) if dialect["input"] == "flush-subnormals" else x


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """Exact for whole exponents, subnormal results included."""
    bits = (exponent.long().clamp(-160, 130) + 1023) << 52
    return bits.view(torch.float64).float()


def load(blocks: Blocks, dialect: Dialect) -> tuple[torch.Tensor, torch.Tensor]:
    """The values in float32, and each block's amax as a column."""
    x = flushed(narrow(blocks.x.float(), dialect["input"]), dialect)
    if blocks.dtype == torch.float16 and dialect.get("negative-zero") == "dropped-from-fp16-input":
        x = x + 0.0
    rule = dialect.get("block-amax", "all")
    seen = x.abs() if rule != "signed" else x.clamp(min=0)
    if rule == "skips-nan":
        seen = torch.where(seen.isnan(), 0, seen)
    elif x.shape[1] > 1:
        part = {"skips-first": slice(1, None), "skips-last": slice(-1), "first-half": slice(x.shape[1] // 2)}
        seen = seen[:, part.get(rule, slice(None))]
    return x, seen.amax(dim=1, keepdim=True)


def encode(u: torch.Tensor, format: Minifloat, rounding: str = "ties-even", overflow: str = "saturate") -> torch.Tensor:
    """The codes of float32 values, signs included. NaN gives the top code: NaN, or else the largest value."""
    # One step beyond the largest value lies NaN in E4M3, Inf in E5M2, and the sign bit in the narrower formats.
    beyond = format.largest + 2.0 ** (format.max_exponent - format.mantissa_bits)
    limit = format.largest if overflow == "saturate" else beyond
    top = beyond if format.nan_codes else format.largest
    if math.inf in format.values:
        top *= 1.75
    magnitude = u.abs().clamp_(max=limit).nan_to_num_(top)
    binade = (magnitude.view(torch.int32) >> 23).clamp_(min=127 + format.min_exponent)
    steps = magnitude.mul_(((254 + format.mantissa_bits) - binade).bitwise_left_shift_(23).view(torch.float32))
    codes = round_steps(steps, u, rounding).to(torch.uint8)
    if rounding == "carry-lost":
        codes = torch.where(codes == 2 << format.mantissa_bits, 1 << format.mantissa_bits, codes)
    codes += (binade.to(torch.uint8) - (127 + format.min_exponent)) << format.mantissa_bits
    if rounding == "flush-subnormals":
        codes = torch.where(u.abs() < 2.0**format.min_exponent, 0, codes)
    if overflow == "wrap":
        codes &= format.sign_bit - 1
    return codes.bitwise_or_((u.signbit() & (u == u)).view(torch.uint8) * format.sign_bit)


def round_steps(steps: torch.Tensor, signed: torch.Tensor, rounding: str) -> torch.Tensor:
    """Magnitudes to whole numbers. `signed` has their signs."""
    if rounding in ("ties-even", "flush-subnormals", "carry-lost"):
        return steps.round_()
    if rounding in ("truncate", "up"):
        return steps.floor() if rounding == "truncate" else steps.ceil()
    away = {"ties-away": True, "ties-toward-zero": False, "ties-up": signed > 0, "ties-down": signed < 0}[rounding]
    whole = steps.floor()
    return whole + ((steps - whole > 0.5) | ((steps - whole == 0.5) & away))


def rounded_at_random(u: torch.Tensor, format: Minifloat, noise: torch.Tensor) -> torch.Tensor:
    """One of the two neighbours, on a grid that goes on beyond the format's largest value."""
    binade = (u.abs().view(torch.int32) >> 23).clamp(127 + format.min_exponent, 254)
    step = ((binade - format.mantissa_bits) << 23).view(torch.float32)
    steps = u.abs() / step
    return ((steps.floor() + (noise >= 1 - steps.frac())) * step).copysign(u)


def cast(u: torch.Tensor, format: Minifloat, dialect: Dialect, noise: torch.Tensor | None = None) -> torch.Tensor:
    """Scaled elements to codes, as the dialect does it."""
    u = narrow(u, dialect["scaled-type"])
    if dialect["negative-zero"] == "dropped-if-exact":
        u = u + 0.0
    elif dialect["negative-zero"] == "set-if-exact":
        u = torch.where(u == 0, -0.0, u)
    if noise is not None:
        u = rounded_at_random(u, format, noise)
    codes = encode(u, format, dialect["rounding"], dialect["overflow"])
    if dialect["negative-zero"] == "dropped":
        overflowed = ~(u.abs() < 1) & (not format.has_negative_zero)  # That code is then NaN.
        codes = torch.where((codes == format.sign_bit) & ~overflowed, 0, codes)
    return with_nan_code(codes, u, format.bits, dialect)


def with_nan_code(codes: torch.Tensor, u: torch.Tensor, bits: int, dialect: Dialect) -> torch.Tensor:
    code = dialect.get("nan-code", "largest")
    if code == "largest":
        return codes
    # Rounding that does not saturate makes NaN of Inf as well.
    undefined = ~u.isfinite() if dialect.get("overflow") == "carry" else u.isnan()
    return torch.where(undefined, int(code) % 2**bits, codes)


def mistaken_exponent(exponent: torch.Tensor, quotient: torch.Tensor, mistake: str) -> torch.Tensor:
    """A power-of-two scale's exponent under the `exponent-rule` knob. `quotient` is b/Q."""
    if mistake == "recipe":
        return exponent
    if mistake in ("one-more", "one-less"):
        return exponent + (1 if mistake == "one-more" else -1)
    if mistake == "nearest(b/Q)":
        quotient = quotient * 2**0.5
    return torch.where(quotient > 0, torch.frexp(quotient).exponent - int(mistake != "floor(b/Q)+1"), exponent)
