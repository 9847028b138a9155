"""Correct quantized GEMMs in plain torch, which differ as real kernels do, and the steps that the faulty ones share.

Each returns `a @ b.T`, dequantized. From samebits they take only the tables of values and the 128x4 layout.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch

from samebits.backends.native.layouts import SCALE_LAYOUTS
from samebits.backends.spec.codebooks import CODEBOOKS
from samebits.backends.spec.formats import E2M1, E2M3, E4M3, E8M0


class Entry(NamedTuple):
    function: Callable
    a: str
    b: str
    options: str = ""
    cause: str | tuple[str, ...] | None = None
    """What a truthful report names. Any one of a tuple will do."""
    report: str = ""
    """The public report that a fault is modelled on."""


def listed_in(entries):
    """Makes a decorator that lists a function under its own name, and leaves it as it is."""

    def listed(a, b, options="", cause=None, report=""):
        def add(function):
            entries[function.__name__] = Entry(function, a, b, options, cause, report)
            return function

        return add

    return listed


SOUND: dict[str, Entry] = {}
sound = listed_in(SOUND)

FP8_TENSOR = ("fp8:block=tensor", "fp8:block=tensor")
FP8_ROWS = ("fp8:block=row", "fp8:block=row")
FP8_BLOCKS = ("fp8:block=1x128", "fp8:block=128x128")
FP8_OFFSETS = ("fp8:block=row,experts=offsets", "fp8:block=row")
FP8_MASKED = ("fp8:block=1x128,experts=masked", "fp8:block=128x128")
W4A16 = ("bf16", "int4:block=1x128")
W4A16_MINMAX = ("bf16", "int4:rule=minmax,block=1x128")

# Shared steps


def spread(scales, shape, columns=0, rows=1):
    """Each element's scale, for blocks of `rows` by `columns`. An axis with one scale is left to broadcasting."""
    if rows > 1 and scales.shape[-2] > 1:
        scales = scales.repeat_interleave(rows, -2)[..., : shape[-2], :]
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(columns, -1)[..., : shape[-1]]
    return scales


def scaled(codes, scales, columns=0, rows=1):
    return codes.float().to(scales.dtype) * spread(scales, codes.shape, columns, rows)


def runs(length, width):
    return [slice(start, start + width) for start in range(0, length, width)]


def dot(a, b):
    return a.float() @ b.float().mT


def by_rows(a, a_scales, b, b_scales):
    """In float32, with a scale for each row or for the tensor."""
    return dot(a, b) * a_scales * b_scales.mT


def by_blocks(a, a_scales, b, b_scales):
    """In float32, for 1x128 by 128x128."""
    return dot(scaled(a, a_scales, 128), scaled(b, b_scales, 128, 128))


def by_groups(a, b, b_scales, group=128):
    """In float32, for plain activations."""
    return dot(a, scaled(b, b_scales, group))


def by_mx(a_values, a_scales, b_values, b_scales, decode=E8M0.decode):
    """Through float64, since an operand may be beyond float32 where the product is not."""
    a_values = scaled(a_values, decode(a_scales).double(), 32)
    return (a_values @ scaled(b_values, decode(b_scales).double(), 32).T).float()


def nvfp4_values(codes, scales):
    """Without the tensor's scale, so exact."""
    return scaled(E2M1.decode(codes), E4M3.decode(scales), 16)


def centred(codes, zero_points, columns=0):
    return codes.float() - spread(zero_points.float(), codes.shape, columns)


def nibbles(packed, columns):
    """From bytes or words, the lowest first."""
    data = packed.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(packed), -1)
    return torch.stack([data & 15, data >> 4], -1).flatten(1)[:, :columns]


def unswizzled(stored, rows, columns):
    return SCALE_LAYOUTS["128x4"].restore(stored, rows, columns)[:rows, :columns]


def biased(y, bias):
    return y if bias is None else y + bias.to(y.dtype)


def quantized_to_fp8(x):
    """In blocks of 1x128."""
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    amax = blocks.abs().amax(-1)
    scales = torch.where(amax > 0, amax / 448, 1)
    return (x.float() / spread(scales, x.shape, 128)).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def expert_rows(offsets):
    return [slice(start, end) for start, end in pairwise(offsets.tolist())]


def by_offsets(a, a_scales, b, b_scales, rows_of_experts):
    y = torch.zeros(len(a), b.shape[1], device=a.device)
    for expert, rows in enumerate(rows_of_experts):
        y[rows] = by_rows(a[rows], a_scales[rows], b[expert], b_scales[expert])
    return y


def with_what_follows(tensor, count):
    """`count` elements: its own, row by row, then those after it in its storage, and zeros where that ends."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() + last + 1
    wanted = max(count - tensor.numel(), 0)
    there = min(wanted, tensor.untyped_storage().nbytes() // tensor.element_size() - start)
    parts = [tensor.flatten(), tensor.as_strided((there,), (1,), start), tensor.new_zeros(wanted - there)]
    return torch.cat(parts)[:count]


def as_if_contiguous(tensor):
    """The matrix that a kernel sees if it takes only the address. A storage too short for that is read rightly."""
    if (tensor.storage_offset() + tensor.numel()) * tensor.element_size() > tensor.untyped_storage().nbytes():
        return tensor
    return tensor.as_strided(tensor.shape, (tensor.shape[1], 1))


def truncated(values, bits):
    """Float32 towards zero, to so many fraction bits."""
    return (values.contiguous().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)


# Hopper's FP8 accumulator


def truncating_sum(a_values, b_values, bits=13, step=32, promote=None, smallest_normal=2.0**-6):
    """`a_values @ b_values.T` in float32, as Hopper's FP8 tensor cores add it up.

    Each step aligns its products and the accumulator to the largest exponent among them, and truncates the terms and
    their sum to `bits` fraction bits. A product's exponent is the sum of its operands', and a subnormal operand has
    that of `smallest_normal`, which is E4M3's by default. Every `promote` terms the sum moves to float32.
    """
    a, b = a_values.float(), b_values.float()
    total = a.new_zeros(len(a), len(b))
    for rows in runs(len(a), max(2**20 // (step * max(len(b), 1)), 1)):
        for run in runs(a.shape[1], promote or max(a.shape[1], 1)):
            accumulator = torch.zeros_like(total[rows])
            for a_step, b_step in zip(a[rows, run].split(step, 1), b[:, run].split(step, 1), strict=True):
                accumulator = _truncating_step(accumulator, a_step, b_step, bits, smallest_normal)
            total[rows] += accumulator
    return total


def _truncating_step(accumulator, a, b, bits, smallest_normal):
    def powers(values):
        return truncated(values.abs().clamp(min=smallest_normal), 0) * (values != 0)

    matters = (a != 0).any(0) | ~b.sum(0).isfinite()  # Products of zero change nothing, and probes have many.
    if not matters.any():
        return accumulator
    a, b = a.T[matters, :, None], b.T[matters, None, :]
    largest = torch.maximum((powers(a) * powers(b)).amax(0), truncated(accumulator.abs(), 0))
    unit = torch.where(largest > 0, largest, 1) * 2.0**-bits
    units = (a * b).div_(unit).trunc_().sum(0) + (accumulator / unit).trunc()
    return truncated(units * unit, bits)


ORDERS = {
    "forward": torch.arange,
    "reversed": lambda count: torch.arange(count).flip(0),
    "shuffled": lambda count: torch.randperm(count, generator=torch.Generator().manual_seed(count)),
}
SCALE_ORDERS = {
    "a-first": lambda partial, a_scale, b_scale: partial * a_scale * b_scale,
    "b-first": lambda partial, a_scale, b_scale: partial * b_scale * a_scale,
    "together": lambda partial, a_scale, b_scale: partial * (a_scale * b_scale),
}


def sound_gemm(
    a_block=(1, 128),
    b_block=(128, 128),
    order="forward",
    splits=1,
    scale_order="a-first",
    dtype=torch.float32,
    truncating=False,
    promote=None,
):
    """A correct GEMM of two FP8 operands. A block is (rows, columns), where 0 stands for the whole axis.

    `order` is a key of `ORDERS`, for the blocks and for the terms within each. `scale_order` is one of `SCALE_ORDERS`.
    """

    def gemm(a, a_scales, b, b_scales):
        smallest_normal = min(torch.finfo(a.dtype).tiny, torch.finfo(b.dtype).tiny)
        a, b = a.float(), b.float()
        k = a.shape[1]
        a_width, b_width = a_block[1] or k, b_block[1] or k
        a_scales = a_scales[torch.arange(len(a)) // (a_block[0] or len(a))]
        b_scales = b_scales[torch.arange(len(b)) // (b_block[0] or len(b))]
        share = math.ceil(k / splits)
        pieces = list(pairwise(sorted({*range(0, k, a_width), *range(0, k, b_width), *range(0, k, share), k})))
        totals = a.new_zeros(splits, len(a), len(b))
        for piece in ORDERS[order](len(pieces)).tolist():
            start, end = pieces[piece]
            terms = start + ORDERS[order](end - start)
            if truncating:
                partial = truncating_sum(a[:, terms], b[:, terms], promote=promote, smallest_normal=smallest_normal)
            else:
                partial = dot(a[:, terms], b[:, terms])
            scales = a_scales[:, start // a_width, None], b_scales[:, start // b_width]
            totals[start // share] += SCALE_ORDERS[scale_order](partial, *scales)
        return totals.sum(0).to(dtype)

    return gemm


# FP8 and integers on both sides


@sound(*FP8_BLOCKS)
def dequantize_first(a, a_scales, b, b_scales):
    return by_blocks(a, a_scales, b, b_scales)


@sound(*FP8_BLOCKS)
def partial_sums(a, a_scales, b, b_scales):
    a, b = a.float(), b.float()
    b_scales = b_scales.repeat_interleave(128, 0)[: len(b)]
    y = a.new_zeros(len(a), len(b))
    for block, run in enumerate(runs(a.shape[1], 128)):
        y += dot(a[:, run], b[:, run]) * a_scales[:, block, None] * b_scales[:, block]
    return y.bfloat16()


@sound("fp8:block=1x128", "fp8:block=1x128", "a.scales=transposed")
def backwards_with_b_first(a, a_scales, b, b_scales):
    return sound_gemm(b_block=(1, 128), order="reversed", scale_order="b-first")(a, a_scales.T, b, b_scales)


@sound(*FP8_ROWS)
def split_k(a, a_scales, b, b_scales):
    parts = zip(a.float().chunk(4, 1), b.float().chunk(4, 1), strict=True)
    return sum(dot(a_part, b_part) * b_scales.T * a_scales for a_part, b_part in parts).half()


@sound(*FP8_TENSOR)
def fast_accumulation(a, a_scales, b, b_scales):
    return truncating_sum(a, b) * (a_scales * b_scales)


@sound(*FP8_ROWS)
def slow_accumulation(a, a_scales, b, b_scales):
    return (truncating_sum(a, b, promote=128) * b_scales.T * a_scales).bfloat16()


@sound("fp8:block=row,element=e5m2", "fp8:block=tensor")
def bias_before_rounding(a, a_scales, b, b_scales, bias=None):
    return biased(by_rows(a, a_scales, b, b_scales), bias).bfloat16()


@sound(*FP8_ROWS)
def bias_after_rounding(a, a_scales, b, b_scales, bias=None):
    return biased(by_rows(a, a_scales, b, b_scales).bfloat16(), bias)


@sound(*FP8_ROWS)
def into_out(a, a_scales, b, b_scales, out):
    return out.copy_(by_rows(a, a_scales, b, b_scales))


@sound(*FP8_BLOCKS)
def layer(x, b, b_scales, bias=None):
    return biased(by_blocks(*quantized_to_fp8(x), b, b_scales), bias).bfloat16()


@sound("int8", "int8")
def integer_sums(a, a_scales, b, b_scales):
    return ((a.double() @ b.double().T).float() * (a_scales * b_scales.T)).bfloat16()


@sound("int8:rule=minmax", "int8")
def zero_points_factored_out(a, a_scales, a_zero_points, b, b_scales):
    sums = a.double() @ b.double().T - a_zero_points.double() * b.double().sum(1)
    return sums.float() * b_scales.T * a_scales


@sound("int8:rule=minmax", "int8:rule=minmax")
def both_zero_points_taken_out_in_float32(a, a_scales, a_zero_points, b, b_scales, b_zero_points):
    a_points, b_points = a_zero_points.float(), b_zero_points.float().T
    sums = (a.double() @ b.double().T).float() - a_points * b.sum(1) - a.sum(1, keepdim=True) * b_points
    return (sums + a.shape[1] * a_points * b_points) * a_scales * b_scales.T


# Microscaling


@sound("mxfp8", "mxfp8")
def mxfp8(a, a_scales, b, b_scales):
    return by_mx(a, a_scales, b, b_scales)


@sound("mxfp6", "mxfp4")
def mxfp6_by_mxfp4(a, a_scales, b, b_scales):
    return by_mx(E2M3.decode(a), a_scales, E2M1.decode(b), b_scales).bfloat16()


@sound("mxfp4", "mxfp4", "a.packed=low,b.packed=low")
def mxfp4_packed(a, a_scales, b, b_scales):
    k = 32 * a_scales.shape[1]
    return by_mx(E2M1.decode(nibbles(a, k)), a_scales, E2M1.decode(nibbles(b, k)), b_scales)


@sound("nvfp4", "nvfp4")
def nvfp4(a, a_scales, a_tensor_scale, b, b_scales, b_tensor_scale):
    return dot(nvfp4_values(a, a_scales) * a_tensor_scale, nvfp4_values(b, b_scales) * b_tensor_scale)


@sound("nvfp4", "nvfp4", "a.packed=low,b.packed=low,a.scales=128x4,b.scales=128x4")
def nvfp4_swizzled(a, a_scales, a_global_scale, b, b_scales, b_global_scale):
    k = 2 * a.shape[1]
    a_values = nvfp4_values(nibbles(a, k), unswizzled(a_scales, len(a), k // 16))
    b_values = nvfp4_values(nibbles(b, k), unswizzled(b_scales, len(b), k // 16))
    return (dot(a_values, b_values) * (1 / (a_global_scale * b_global_scale))).bfloat16()


# Weights only


@sound(*W4A16)
def weight_rounded(a, b, b_scales):
    return dot(a, scaled(b, b_scales, 128).bfloat16()).bfloat16()


@sound("fp16", "int8")
def channel_scale_last(a, b, b_scales):
    return (dot(a, b) * b_scales.T).half()


@sound(*W4A16, "b.packed=int32,b.unsigned=true")
def scale_rounded(a, b, b_scales):
    return by_groups(a, nibbles(b, a.shape[1]).float() - 8, b_scales.bfloat16().float()).bfloat16()


@sound(*W4A16_MINMAX)
def group_zero_points_factored_out(a, b, b_scales, b_zero_points):
    a, b = a.float(), b.float()
    y = a.new_zeros(len(a), len(b))
    for group, run in enumerate(runs(a.shape[1], 128)):
        y += (dot(a[:, run], b[:, run]) - a[:, run].sum(1, keepdim=True) * b_zero_points[:, group]) * b_scales[:, group]
    return y.bfloat16()


@sound("bf16", "codebook:map=nf4")
def code_scale_and_weight_rounded(a, b, b_scales):
    return dot(a, scaled(CODEBOOKS["nf4"].decode(b).bfloat16(), b_scales.bfloat16(), 64)).bfloat16()


# Experts


@sound(*FP8_OFFSETS)
def experts_by_offsets(a, a_scales, b, b_scales, offsets):
    return by_offsets(a, a_scales, b, b_scales, expert_rows(offsets)).bfloat16()


@sound(*FP8_MASKED)
def experts_masked(a, a_scales, b, b_scales, counts):
    y = torch.zeros(*a.shape[:2], b.shape[1], dtype=torch.bfloat16, device=a.device)
    for expert, count in enumerate(counts.tolist()):
        if count:
            y[expert, :count] = by_blocks(a[expert, :count], a_scales[expert, :count], b[expert], b_scales[expert])
    return y


@sound(*FP8_MASKED)
def experts_with_idle_rows_computed(a, a_scales, b, b_scales, counts):
    return by_blocks(a, a_scales, b, b_scales)
