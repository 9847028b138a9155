"""The bitsandbytes value maps, built from their definitions. Each is normalised so that its largest entry is 1."""

from itertools import pairwise

import numpy as np

from .formats import Format

# Quantiles of the normal distribution, as published with QLoRA (arXiv:2305.14314).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3)  # Not E2M1. Code 8 is a second +0.
_FP4 = [float(np.float32(sign * twelfths / 12)) for sign in (1, -1) for twelfths in _FP4_TWELFTHS]


def _cuts(parts: int) -> list[np.float32]:
    """[0.1, 1] cut into equal parts in float32, each cut measured from its nearer end and rounded once."""
    start = np.float32(0.1)
    step = float((np.float32(1) - start) / np.float32(parts))
    from_start = (parts + 1) // 2
    return [np.float32(float(start) + step * i if i < from_start else 1 - step * (parts - i)) for i in range(parts + 1)]


def _dynamic(signed: bool) -> list[float]:
    """Seven decades; each holds the centres of twice as many parts as the one below."""
    values = [0.0, 1.0]
    for decade in range(7):
        for low, high in pairwise(_cuts(2 ** (decade if signed else decade + 1))):
            value = float((low + high) / np.float32(2) * np.float32(10.0 ** (decade - 6)))
            values += [value, -value] if signed else [value]
    return sorted(values)


def _fp8(exponent_bits: int) -> list[float]:
    """Not OCP FP8: there is no NaN, and the subnormals sit two binades below where they would join the normals."""
    steps = 2 ** (7 - exponent_bits)
    bias = 2 ** (exponent_bits - 1)
    magnitudes = [step / steps * 2.0**-bias for step in range(steps)]
    magnitudes += [(1 + step / steps) * 2.0**power for power in range(2 - bias, bias + 1) for step in range(steps)]
    scaled = [float(np.float32(value) / np.float32(magnitudes[-1])) for value in magnitudes[1:]]
    return [*(-value for value in reversed(scaled)), 0.0, -0.0, *scaled]


_MAPS = {
    "dynamic": _dynamic(signed=True),
    "dynamic-unsigned": _dynamic(signed=False),
    "nf4": _NF4,
    "fp4": _FP4,
    **{f"fp8-e{bits}m{7 - bits}": _fp8(bits) for bits in range(1, 7)},
}
CODEBOOKS = {name: Format(name, tuple(values)) for name, values in _MAPS.items()}
