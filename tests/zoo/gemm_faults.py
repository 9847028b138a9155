"""GEMMs with one planted fault each, and the cause that `samebits gemm` must name.

`FAULTS` also holds those of `gemm_field_faults` and `gemm_dispatch_faults`.
"""

import itertools
import sys
from pathlib import Path

import torch
from torch.nn.functional import pad

sys.path.append(str(Path(__file__).parents[1]))  # A file that is named on a command line is in no package.

from samebits.backends.native.layouts import SCALE_LAYOUTS
from samebits.backends.spec.codebooks import CODEBOOKS
from samebits.backends.spec.formats import E2M1, E8M0
from zoo.gemm_dispatch_faults import DISPATCH_FAULTS
from zoo.gemm_field_faults import FIELD_FAULTS
from zoo.gemms import (
    FP8_BLOCKS,
    FP8_MASKED,
    FP8_OFFSETS,
    FP8_ROWS,
    FP8_TENSOR,
    W4A16,
    W4A16_MINMAX,
    as_if_contiguous,
    biased,
    by_blocks,
    by_groups,
    by_mx,
    by_offsets,
    by_rows,
    centred,
    dot,
    expert_rows,
    listed_in,
    nibbles,
    nvfp4_values,
    runs,
    scaled,
    truncated,
    unswizzled,
    with_what_follows,
)

FAULTS = FIELD_FAULTS | DISPATCH_FAULTS
fault = listed_in(FAULTS)
_calls = itertools.count()
_scales_by_shape = {}

# Where scales are read


@fault(*FP8_BLOCKS, cause="misplaced-scales")
def ragged_block_takes_the_scale_before(a, a_scales, b, b_scales):
    whole = max(a.shape[1] // 128, 1)
    return by_blocks(a, a_scales, b, b_scales[:, torch.arange(b_scales.shape[1]).clamp(max=whole - 1)]).bfloat16()


@fault(*FP8_ROWS, cause="shifted-scales")
def next_channels_scale(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b, b_scales.roll(-1, 0)).bfloat16()


@fault(*FP8_BLOCKS, cause="transposed-scales")
def square_grid_of_scales_transposed(a, a_scales, b, b_scales):
    return by_blocks(a, a_scales, b, b_scales.T if len(b_scales) == b_scales.shape[1] else b_scales).bfloat16()


@fault(*FP8_BLOCKS, cause="transposed-scales")
def activation_scales_read_by_column(a, a_scales, b, b_scales):
    return by_blocks(a, a_scales.reshape(a_scales.shape[::-1]).T, b, b_scales).bfloat16()


@fault("mxfp8", "mxfp8", cause="swizzled-scales")
def swizzle_assumed(a, a_scales, b, b_scales):
    rows, columns = b_scales.shape
    return by_mx(a, a_scales, b, unswizzled(pad(b_scales, (0, -columns % 4, 0, -rows % 128)), rows, columns))


@fault("mxfp8", "mxfp8", "a.scales=128x4", cause="unswizzled-scales")
def swizzle_ignored(a, a_scales, b, b_scales):
    rows, columns = len(a), a.shape[1] // 32
    return by_mx(a, a_scales.reshape(SCALE_LAYOUTS["128x4"].padded(rows, columns))[:rows, :columns], b, b_scales)


# What scales mean


@fault(*FP8_TENSOR, cause="inverse-scales")
def divides_by_the_weights_scale(a, a_scales, b, b_scales):
    return dot(a, b) * a_scales / b_scales


@fault("mxfp4", "mxfp4", cause=("scale-bias", "output-factor"))
def exponent_bias_of_128(a, a_scales, b, b_scales):
    return by_mx(E2M1.decode(a), a_scales, E2M1.decode(b), b_scales, lambda scales: E8M0.decode(scales) / 2)


@fault("nvfp4", "nvfp4", cause="missing-scale")
def weights_tensor_scale_forgotten(a, a_scales, a_tensor_scale, b, b_scales, b_tensor_scale):
    return (dot(nvfp4_values(a, a_scales), nvfp4_values(b, b_scales)) * a_tensor_scale).bfloat16()


@fault(*FP8_ROWS, cause="repeated-scale")
def small_batches_scaled_twice(a, a_scales, b, b_scales):
    y = by_rows(a, a_scales, b, b_scales)
    return (y * a_scales if len(a) <= 16 else y).bfloat16()


@fault("bf16", "nvfp4", cause="misdecoded-scales")
def subnormal_scales_flushed(a, b, b_scales, b_tensor_scale):
    return (dot(a, nvfp4_values(b, b_scales.where(b_scales >= 8, 0))) * b_tensor_scale).bfloat16()


@fault(*FP8_BLOCKS, cause="zero-scales")
def accumulator_rescaled_by_ratios(a, a_scales, b, b_scales):
    """It is kept in units of the current block's scales, so a later scale of zero divides by zero."""
    a, b = a.double(), b.double()
    b_scales = b_scales.double().repeat_interleave(128, 0)[: len(b)]
    y, unit = 0, None
    for block, run in enumerate(runs(a.shape[1], 128)):
        before, unit = unit, a_scales[:, block, None] * b_scales[:, block]
        y = (y * (before / unit) if block else 0) + a[:, run] @ b[:, run].T
    return (y * unit).bfloat16()


@fault(*FP8_ROWS, cause="narrow-scales")
def scales_kept_in_bf16(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b, b_scales.bfloat16().float()).bfloat16()


# Codes


@fault(*W4A16, "b.packed=low", cause="nibble-order")
def high_nibble_first(a, b, b_scales):
    return by_groups(a, (nibbles((b << 4) | (b >> 4), a.shape[1]) ^ 8).float() - 8, b_scales).bfloat16()


@fault(*W4A16, "b.packed=int32,b.unsigned=true", cause=("nibble-order", "misplaced-codes"))
def words_read_in_awq_order(a, b, b_scales):
    codes = nibbles(b, 8 * b.shape[1]).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
    return by_groups(a, codes[:, : a.shape[1]].float() - 8, b_scales).bfloat16()


@fault(*W4A16, "b.packed=low", cause="unsigned-codes")
def signed_nibbles_read_as_counting_up(a, b, b_scales):
    return by_groups(a, nibbles(b, a.shape[1]).float() - 8, b_scales).bfloat16()


@fault(*W4A16_MINMAX, cause="stored-zero-point")
def zero_points_off_by_one(a, b, b_scales, b_zero_points):
    return by_groups(a, centred(b, b_zero_points.float() + 1, 128), b_scales).bfloat16()


@fault("int8:rule=minmax", "int8", cause="stored-zero-point")
def first_rows_zero_point_for_all(a, a_scales, a_zero_points, b, b_scales):
    return by_rows(centred(a, a_zero_points[:1]), a_scales, b, b_scales).bfloat16()


@fault("bf16", "fp8:block=row", cause="misdecoded-codes")
def subnormal_codes_flushed(a, b, b_scales):
    values = b.float()
    return (dot(a, values.masked_fill(values.abs() < 2**-6, 0)) * b_scales.T).bfloat16()


@fault("int8", "int8", cause="misdecoded-codes")
def lowest_code_clamped(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b.clamp(min=-127), b_scales).bfloat16()


@fault("bf16", "codebook:map=nf4", cause="misdecoded-codes")
def typo_in_the_table(a, b, b_scales):
    return by_groups(a, CODEBOOKS["nf4"].decode(b).masked_fill(b == 12, 0.4470983), b_scales, 64).bfloat16()


# Sums


@fault(*FP8_ROWS, cause="dropped-terms")
def k_tail_dropped(a, a_scales, b, b_scales):
    whole = a.shape[1] // 64 * 64 or a.shape[1]
    return by_rows(a[:, :whole], a_scales, b[:, :whole], b_scales).bfloat16()


@fault(*FP8_BLOCKS, cause="dropped-terms")
def split_k_loses_an_odd_block(a, a_scales, b, b_scales):
    """Up to 16 rows and from 8 blocks, K is cut in two halves of whole blocks."""
    blocks = a_scales.shape[1]
    if len(a) <= 16 and blocks >= 8:
        blocks -= blocks % 2
    k = 128 * blocks
    return by_blocks(a[:, :k], a_scales[:, :blocks], b[:, :k], b_scales[:, :blocks]).bfloat16()


@fault("int8", "int8", cause="repeated-terms")
def last_tile_moved_back(a, a_scales, b, b_scales):
    """To stay in bounds it overlaps the tile before, and is not masked."""
    k = a.shape[1]
    terms = torch.arange(k)
    if k > 32 and k % 32:
        terms = torch.cat([terms[: k - k % 32], terms[-32:]])
    return by_rows(a[:, terms], a_scales, b[:, terms], b_scales).bfloat16()


@fault(*W4A16, cause="narrow-sums")
def split_k_reduced_in_bf16(a, b, b_scales):
    weight = scaled(b, b_scales, 128)
    return sum(dot(a[:, run], weight[:, run]).bfloat16() for run in runs(a.shape[1], 256))


@fault(*FP8_BLOCKS, cause="narrow-sums")
def blocks_accumulated_in_fp16(a, a_scales, b, b_scales):
    a, b = scaled(a, a_scales, 128), scaled(b, b_scales, 128, 128)
    y = torch.zeros(len(a), len(b), dtype=torch.float16, device=a.device)
    for run in runs(a.shape[1], 128):
        y = (y + dot(a[:, run], b[:, run])).half()
    return y


@fault(*FP8_ROWS, cause="early-narrowing")
def sum_rounded_before_its_scales(a, a_scales, b, b_scales):
    return (dot(a, b).bfloat16().float() * a_scales * b_scales.T).bfloat16()


@fault(*FP8_BLOCKS, cause="narrow-operands")
def dequantized_to_bf16(a, a_scales, b, b_scales):
    return dot(scaled(a, a_scales, 128).bfloat16(), scaled(b, b_scales, 128, 128).bfloat16()).bfloat16()


@fault("fp16", "int8", cause="narrow-operands")
def fp16_activations_cast_to_bf16(a, b, b_scales):
    return (dot(a.bfloat16(), b) * b_scales.T).half()


# Outputs


@fault(*FP8_ROWS, cause="narrow-output")
def float32_by_way_of_bf16(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b, b_scales).bfloat16().float()


@fault(*FP8_ROWS, cause="narrow-output")
def bf16_by_way_of_fp16(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b, b_scales).half().bfloat16()


@fault(*FP8_ROWS, cause="output-rounding")
def output_truncated(a, a_scales, b, b_scales):
    return truncated(by_rows(a, a_scales, b, b_scales), 7).bfloat16()


@fault("int8", "int8", cause="output-rounding")
def ties_rounded_away(a, a_scales, b, b_scales):
    y = by_rows(a, a_scales, b, b_scales)
    return truncated((y.view(torch.int32) + 0x8000).view(torch.float32), 7).bfloat16()


@fault(*FP8_TENSOR, cause="output-factor")
def doubled_as_for_fnuz(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b, 2 * b_scales).bfloat16()


@fault(*FP8_ROWS, cause="misplaced-outputs")
def swapped_operands_not_swapped_back(a, a_scales, b, b_scales):
    """Up to 64 rows it computes the transposed product."""
    y = by_rows(a, a_scales, b, b_scales).bfloat16()
    return y.T.reshape(y.shape) if len(a) <= 64 else y


@fault(*FP8_ROWS, cause="wrong-bias")
def bias_added_by_each_split(a, a_scales, b, b_scales, bias=None):
    y = biased(by_rows(a, a_scales, b, b_scales), bias)
    return (biased(y, bias) if a.shape[1] > 1024 else y).bfloat16()


@fault(*FP8_ROWS, cause="unwritten")
def last_rows_unwritten(a, a_scales, b, b_scales, out):
    rows = len(a) // 16 * 16 or len(a)
    out[:rows] = by_rows(a, a_scales, b, b_scales)[:rows]
    return out


@fault(*FP8_ROWS, cause="unwritten")
def out_added_to(a, a_scales, b, b_scales, out):
    return out.copy_(out + by_rows(a, a_scales, b, b_scales))


# Memory and state


@fault(*FP8_ROWS, cause="reads-beyond")
def only_activations_masked(a, a_scales, b, b_scales):
    """The weight's tail is multiplied by zeros, which hides anything but NaN."""
    k, extra = a.shape[1], -a.shape[1] % 64
    b = with_what_follows(b, b.numel() + extra).unfold(0, k + extra, k)
    return by_rows(pad(a.float(), (0, extra)), a_scales, b, b_scales).bfloat16()


@fault(*FP8_ROWS, cause="writes-beyond")
def last_store_unmasked(a, a_scales, b, b_scales, out):
    """The last row is stored in vectors of 8."""
    out.copy_(by_rows(a, a_scales, b, b_scales))
    end = out[-1, -1].storage_offset() + 1
    room = out.untyped_storage().nbytes() // out.element_size() - end
    out.as_strided((min(-len(b) % 8, room),), (1,), end).zero_()
    return out


@fault(*FP8_BLOCKS, cause="strides")
def scale_strides_ignored(a, a_scales, b, b_scales):
    return by_blocks(a, as_if_contiguous(a_scales), b, b_scales).bfloat16()


@fault(*FP8_ROWS, cause="storage-offset")
def storage_offset_ignored(a, a_scales, b, b_scales):
    return by_rows(a.as_strided(a.shape, a.stride(), 0), a_scales, b, b_scales).bfloat16()


@fault(*FP8_ROWS, cause="shared-state")
def scales_cached_by_shape(a, a_scales, b, b_scales):
    return by_rows(a, a_scales, b, _scales_by_shape.setdefault((b.shape, b.device), b_scales.clone())).bfloat16()


@fault(*FP8_ROWS, cause="nondeterministic")
def race_loses_an_update(a, a_scales, b, b_scales):
    """On every other call, one row misses the second half of K."""
    a, call = a.float(), next(_calls)
    if call % 2:
        a[call // 2 % len(a), a.shape[1] // 2 :] = 0
    return by_rows(a, a_scales, b, b_scales).bfloat16()


@fault("fp8:block=row", "fp8:block=tensor", cause="modifies-input")
def scales_folded_in_place(a, a_scales, b, b_scales):
    return (dot(a, b) * a_scales.mul_(b_scales)).bfloat16()


# Experts


@fault(*FP8_MASKED, cause="idle-rows")
def idle_rows_in_a_shared_maximum(a, a_scales, b, b_scales, counts):
    """Each expert's scales are normalised by a power of two near their largest, idle rows included."""
    unit = truncated(a_scales.abs().amax((1, 2), keepdim=True), 0).clamp(min=2.0**-126)
    return (by_blocks(a, a_scales / unit, b, b_scales) * unit).bfloat16()


@fault(*FP8_OFFSETS, cause="expert-leak")
def first_experts_scales_for_all(a, a_scales, b, b_scales, offsets):
    return by_offsets(a, a_scales, b, b_scales[:1].expand_as(b_scales), expert_rows(offsets)).bfloat16()


@fault(*FP8_OFFSETS, cause=("expert-offsets", "expert-leak"))
def empty_experts_not_counted(a, a_scales, b, b_scales, offsets):
    live = [rows for rows in expert_rows(offsets) if rows.stop > rows.start]
    return by_offsets(a, a_scales, b, b_scales, live).bfloat16()


@fault(*FP8_OFFSETS, cause=("expert-offsets", "expert-leak"))
def offsets_assumed_aligned(a, a_scales, b, b_scales, offsets):
    starts = torch.cat([offsets[:-1] // 4 * 4, offsets[-1:]])
    return by_offsets(a, a_scales, b, b_scales, expert_rows(starts)).bfloat16()
