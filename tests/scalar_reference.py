"""A slow quantizer in exact fractions and index loops. It imports nothing from samebits.

The judge and the reference share the code that cuts a tensor into blocks, and the formats' tables. A fault there would
fool both alike, so this is written from the formats' definitions and shares none of it.
"""

import math
from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np

NUMPY_TYPES = {
    "e2m1": (ml_dtypes.float4_e2m1fn, 16),
    "e2m3": (ml_dtypes.float6_e2m3fn, 64),
    "e3m2": (ml_dtypes.float6_e3m2fn, 64),
    "e4m3": (ml_dtypes.float8_e4m3fn, 256),
    "e5m2": (ml_dtypes.float8_e5m2, 256),
    "e4m3fnuz": (ml_dtypes.float8_e4m3fnuz, 256),
}


def minifloat(name):
    """The finite values, by code."""
    dtype, count = NUMPY_TYPES[name]
    return table_of(np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64).tolist())


def integers(bits):
    """By the byte that holds each one."""
    return {value % 256: Fraction(value) for value in range(-(2 ** (bits - 1)), 2 ** (bits - 1))}


def table_of(values):
    return {code: Fraction(value) for code, value in enumerate(values) if math.isfinite(value)}


def nearest(table, value):
    """The nearest code, and at a tie the even one."""
    return min(table, key=lambda code: (abs(table[code] - value), code % 2, code))


def blocks_of(shape, block):
    """Each block's elements, as indices into the flattened tensor. `block` is `tensor`, a length or a shape."""
    total = math.prod(shape)
    if block == "tensor":
        return [list(range(total))]
    if isinstance(block, int):
        return [list(range(start, min(start + block, total))) for start in range(0, total, block)]
    width = shape[-1]
    height = total // width
    found = {}
    for row, column in product(range(height), range(width)):
        found.setdefault((row // block[0], column // block[1]), []).append(row * width + column)
    return [found[place] for place in sorted(found)]


def floor_log2(value):
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    return exponent if Fraction(2) ** exponent <= value else exponent - 1


def ceil_log2(value):
    return -floor_log2(1 / value)


def float32(value):
    return Fraction(float(np.float32(float(value))))


# A scale rule takes a block's values and the tensor's amax, and gives the stored scale and the worth of one unit.


def mx(table, rule):
    largest = max(table.values())
    steps = sum(1 <= value < 2 for value in table.values())

    def scale(values, tensor_amax):
        amax = max(map(abs, values))
        half_step = Fraction(2) ** floor_log2(amax) / (2 * steps)
        exponent = {
            "floor": floor_log2(amax) - floor_log2(largest),
            "ceil": ceil_log2(amax) - floor_log2(largest),
            "even": floor_log2(amax + half_step) - floor_log2(largest),
            "rceil": ceil_log2(amax / largest),
        }[rule]
        return exponent + 127, Fraction(2) ** exponent

    return scale


def amax_over_largest(table, pow2=False, bound=None):
    """FP8, integers, and codebooks, whose largest entry is 1."""

    def scale(values, tensor_amax):
        ideal = max(map(abs, values)) / Fraction(bound or max(table.values()))
        unit = Fraction(2) ** ceil_log2(ideal) if pow2 else float32(ideal)
        return float(unit), unit

    return scale


def nvfp4(targets, bound, error=None):
    """With two targets it is four-over-six: the one whose `error` over the block's differences is smaller wins."""
    elements = minifloat("e2m1")
    scales = minifloat("e4m3")

    def scale(values, tensor_amax):
        tensor_scale = tensor_amax / (targets[0] * bound)
        codes = [nearest(scales, max(map(abs, values)) / target / tensor_scale) for target in targets]

        def its_error(code):
            unit = scales[code] * tensor_scale
            return error([abs(elements[nearest(elements, value / unit)] * unit - value) for value in values])

        chosen = min(codes, key=its_error) if error else codes[0]
        return chosen, scales[chosen] * tensor_scale

    return scale


def quantize(numbers, shape, block, table, scale_rule):
    """From a flat list of floats: the codes, flat, and each block's stored scale in row-major order."""
    values = list(map(Fraction, numbers))
    tensor_amax = max(map(abs, values))
    codes = [None] * len(values)
    scales = []
    for indices in blocks_of(shape, block):
        stored, unit = scale_rule([values[index] for index in indices], tensor_amax)
        scales.append(stored)
        for index in indices:
            codes[index] = nearest(table, values[index] / unit)
    return codes, scales
