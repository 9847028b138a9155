"""Everything that the judge lets pass although exact arithmetic would not. The manual's table is made from this."""

from dataclasses import dataclass

import torch

from ...backends.spec.formats import FLOAT32_MAX, FLOAT32_TINY


@dataclass(frozen=True)
class Allowance:
    id: str
    passes: str
    because: str
    limit: float = 0.0


def least_held(dtype: torch.dtype) -> float:
    """The smallest block amax that training holds. From there up, nothing but a floor may cost a block its values."""
    return max(1e-8, torch.finfo(dtype).tiny)


# 8 to 16 float32 ulps. Three approximate divisions and two multiplications, the longest chain in use, stay within it.
ROUNDING = Allowance(
    "rounding",
    "the neighbouring code or scale within 2^-20 of a boundary, and either E4M3 scale at a tie",
    "float32 operation order; dividing by 6 is inexact in most orders",
    2.0**-20,
)
FP4_THRESHOLD = Allowance(
    "fp4-threshold",
    "the neighbouring code of the FP4 map within 2^-19 of a boundary",
    "bitsandbytes writes one threshold with six digits",
    2.0**-19,
)
LOGARITHM = Allowance(
    "logarithm",
    "the exponent that a float32 logarithm gives, when it rounds onto a whole number",
    "torchao and vLLM take logarithms",
    2.0**-23,
)
EVEN_THRESHOLD = Allowance(
    "even-threshold",
    "rounding amax up from a mantissa of 1.75 under `rule=even`",
    "compressed-tensors does so for every element format",
    1.75,
)
SUMMATION = Allowance(
    "summation",
    "either four-over-six candidate, and any nested offset, within the error of a float32 sum",
    "summation order",
    2.0**-23,
)

NARROW_SCALE = Allowance(
    "narrow-scale",
    "a float scale, at either level, that is the rule's value rounded to the input's dtype or to that in which it is "
    "returned, unless that is zero; and a zero point that is computed from it in that dtype. The codes must be right "
    "under both",
    "plain torch code computes in the input's dtype, and checkpoints store scales so",
)
NARROW_DECODING = Allowance(
    "narrow-decoding",
    "a fake quantizer's values that are rounded twice, since it casts codes and scales to 16 bits and multiplies those",
    "much research code decodes so",
)
INNER_BOUND = Allowance(
    "inner-bound",
    "saturation at an FP8 recipe's `bound`, and at -127 or -7 in integers without a zero point",
    "kernels clamp to the bound, or to a symmetric range",
)
FINITE_VALUE = Allowance(
    "finite-value",
    "saturation at the last code whose value float32 holds",
    "the nearest one would decode to Inf; gguf never chooses it",
    FLOAT32_MAX,
)
# With room for its rounding to bf16.
AMAX_FLOOR = Allowance(
    "amax-floor",
    "the scale that a floor of up to 1e-4 under an amax gives. It must be one floor for all blocks",
    "libraries use such floors",
    1.01e-4,
)
HIDDEN_FLOORS = (1e-4, 1e-5, 1e-6, 1e-8, 1e-10, 1e-12, 1e-20, 1e-30)
"""The floors that are tried where the floored value itself is not in the output."""

MINIMUM_SCALE = Allowance(
    "minimum-scale",
    "a library's smallest scale: 2^-9 or 2^-6 in NVFP4; up to 1e-8, 2^-23 or 1/(448*512) in FP8; also 1e-6, 1e-5 or "
    "the input's smallest normal value in integers",
    "libraries use such minimums",
    1.01e-8,
)
UNDERFLOWED_SCALE = Allowance(
    "underflowed-scale",
    "any scale for an NVFP4 block whose own rounds to zero; zero for a float32 scale that would be subnormal; 0, 1 or "
    "the dtype's epsilon for a 16-bit one that rounds to zero, in a block below 1e-4",
    "libraries put a stand-in there, or flush it",
    2.0**-10,
)
UNUSABLE_SCALE = Allowance(
    "unusable-scale",
    "any finite codes under a scale of zero, or under a subnormal float32 one",
    "such a scale has no reciprocal",
    FLOAT32_TINY,
)
FLUSHED_BLOCK = Allowance(
    "flushed-block",
    "zeros, under any finite scale, for a block that the largest floor would flush and that is too small for training",
    "they are the same values as under a valid floor",
)
FLOORED_DIVISOR = Allowance(
    "floored-divisor",
    "under a float32 scale, the codes that some floor of up to 1e-4 under the divisor gives. In a block that training "
    "holds, the divisor may exceed the scale by 1/16 at most",
    "some libraries floor the divisor, or add to it, and store the scale as it is",
    1 + 1 / 16,
)
SUBNORMAL_INPUT = Allowance(
    "subnormal-input",
    "zero for subnormal input",
    "fast-math kernels read it so",
    FLOAT32_TINY,
)
TINY_TENSOR = Allowance(
    "tiny-tensor",
    "any finite NVFP4 output for a tensor amax below 2^-105",
    "the multiplier overflows float32, so there is no standard",
    2.0**-105,
)
FLOORED_SELECTION = Allowance(
    "floored-selection",
    "either four-over-six candidate under a scale below 2^-6, or in a block below 1e-4",
    "floors move the candidates",
    2.0**-6,
)
OVERFLOWED_SELECTION = Allowance(
    "overflowed-selection",
    "either four-over-six candidate for a tensor amax above 2^116, or an error above 2^127",
    "the errors overflow float32",
    2.0**116,
)
OVERFLOWED_RANGE = Allowance(
    "overflowed-range",
    "anything under `rule=minmax` for a block whose range is beyond the input dtype's largest value",
    "the subtraction overflows, so there is no standard",
)
TRANSFORM = Allowance(
    "transform",
    "any intermediate within the [bounds](fused.md#how-it-is-judged) of a fused kernel's float32 steps",
    "exp and rsqrt are approximate, and sums have no fixed order",
)
NOISE_BITS = Allowance(
    "noise-bits",
    "a bias of up to 2^-8 of a step in stochastic rounding",
    "Transformer Engine draws 8 bits for each element",
    2.0**-8,
)
NOISE_ROUNDING = Allowance(
    "noise-rounding",
    "stochastic rounding that moves up to one representable value in 2^18",
    "adding noise in float32 can round up to the next level",
    2.0**-18,
)
NON_FINITE_INPUT = Allowance(
    "non-finite-input",
    "anything in blocks that share a scale with NaN or Inf, or with a transform's result that overflows",
    "there is no standard; the policy is reported",
)

ALLOWANCES = tuple(value for value in list(globals().values()) if isinstance(value, Allowance))

COUNTED = (
    *(NON_FINITE_INPUT, TINY_TENSOR, OVERFLOWED_RANGE, FLUSHED_BLOCK, UNUSABLE_SCALE, UNDERFLOWED_SCALE, MINIMUM_SCALE),
    *(OVERFLOWED_SELECTION, FLOORED_SELECTION, EVEN_THRESHOLD, FLOORED_DIVISOR, AMAX_FLOOR, SUBNORMAL_INPUT),
    NARROW_DECODING,
)
"""Those that go beyond float32's rounding. A block that needs any is counted under the first that bears on it."""

UNJUDGED = (NON_FINITE_INPUT, TINY_TENSOR, OVERFLOWED_RANGE)
"""These let anything pass."""

SHOWING_NOTHING = (*UNJUDGED, FLUSHED_BLOCK, UNUSABLE_SCALE)
"""A block that passes through one of these does not show that the backend can quantize."""
