"""GEMMs whose one fault needs two things at once, such as a middling M and a deep K, or very many experts."""

import torch

from zoo.gemms import (
    FP8_OFFSETS,
    FP8_ROWS,
    W4A16,
    W4A16_MINMAX,
    Entry,
    as_if_contiguous,
    biased,
    by_groups,
    by_offsets,
    by_rows,
    centred,
    dot,
    expert_rows,
    listed_in,
    scaled,
    truncated,
)

DISPATCH_FAULTS: dict[str, Entry] = {}
fault = listed_in(DISPATCH_FAULTS)


@fault(*FP8_ROWS, cause="wrong-bias")
def bias_twice_under_split_k(a, a_scales, b, b_scales, bias=None):
    y = biased(by_rows(a, a_scales, b, b_scales), bias)
    return (biased(y, bias) if len(a) <= 32 and a.shape[1] >= 8192 else y).bfloat16()


@fault(*FP8_ROWS, cause="misplaced-scales")
def first_rows_scale_in_a_wide_tile(a, a_scales, b, b_scales):
    return by_rows(a, a_scales[:1] if 16 < len(a) <= 32 and len(b) >= 4096 else a_scales, b, b_scales).bfloat16()


@fault(*FP8_ROWS, cause="dropped-terms")
def second_split_lost_at_a_middling_m(a, a_scales, b, b_scales):
    k = a.shape[1] // 2 if 64 < len(a) <= 96 and a.shape[1] >= 4096 else a.shape[1]
    return by_rows(a[:, :k], a_scales, b[:, :k], b_scales).bfloat16()


@fault(*FP8_ROWS)
def amax_of_the_first_columns(x, b, b_scales):
    scales = x[:, :4096].float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    return by_rows((x / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales, b, b_scales).bfloat16()


@fault(*FP8_OFFSETS, cause=("expert-leak", "expert-offsets"))
def expert_number_in_a_byte(a, a_scales, b, b_scales, offsets):
    wrapped = torch.arange(len(b)) % 256
    return by_offsets(a, a_scales, b.float()[wrapped], b_scales[wrapped], expert_rows(offsets)).bfloat16()


@fault(*W4A16_MINMAX, cause="strides")
def zero_point_strides_ignored(a, b, b_scales, b_zero_points):
    return by_groups(a, centred(b, as_if_contiguous(b_zero_points), 128), b_scales).bfloat16()


@fault("fp16", "int8", cause="wrong-bias")
def fp16_bias_kept_in_bf16(a, b, b_scales, bias=None):
    return biased(dot(a, b) * b_scales.T, None if bias is None else bias.bfloat16()).half()


@fault(*W4A16, cause="narrow-operands")
def activations_in_fp16_when_decoding(a, b, b_scales):
    return by_groups(a.half() if len(a) <= 8 else a, b, b_scales).bfloat16()


@fault("int8:rule=minmax", "int8", cause=("stored-zero-point", "narrow-sums"))
def column_sums_in_int16(a, a_scales, a_zero_points, b, b_scales):
    sums = a.double() @ b.double().T - a_zero_points.double() * b.sum(1).to(torch.int16)
    return (sums.float() * a_scales * b_scales.T).bfloat16()


@fault("bf16", "int4:rule=minmax", cause="narrow-sums")
def row_sums_in_bf16(a, b, b_scales, b_zero_points):
    return ((dot(a, b) - a.sum(1, keepdim=True).float() * b_zero_points.T) * b_scales.T).bfloat16()


@fault("fp16", "int4:rule=minmax,block=1x128", cause="stored-zero-point")
def lowest_zero_point_wraps_in_a_gemv(a, b, b_scales, b_zero_points):
    points = b_zero_points.masked_fill(b_zero_points == -8, 8) if len(a) == 1 else b_zero_points
    return by_groups(a, centred(b, points, 128), b_scales).half()


@fault("int8", "int8", cause="misdecoded-codes")
def lowest_code_clamped_in_small_batches(a, a_scales, b, b_scales):
    b = b.clamp(min=-127) if 1 < len(a) <= 4 else b
    return ((a.double() @ b.double().T).float() * a_scales * b_scales.T).bfloat16()


@fault(*W4A16, cause="narrow-operands")
def activations_in_fp16_at_a_middling_m(a, b, b_scales):
    return by_groups(a.half() if 4 < len(a) <= 8 else a, b, b_scales).bfloat16()


@fault(*FP8_ROWS, cause="dropped-terms")
def splits_of_a_deep_k_rounded_down(a, a_scales, b, b_scales):
    k = a.shape[1] // 128 * 128 if a.shape[1] > 2048 else a.shape[1]
    return by_rows(a[:, :k], a_scales, b[:, :k], b_scales).bfloat16()


@fault(*FP8_ROWS, cause="unwritten")
def last_columns_of_a_wide_weight_unwritten(a, a_scales, b, b_scales, out):
    n = len(b) // 64 * 64 if len(b) > 4096 else len(b)
    out[:, :n] = by_rows(a, a_scales, b[:n], b_scales[:n])
    return out


@fault(*FP8_ROWS, cause="narrow-sums")
def splits_of_a_deep_k_stored_in_fp16(a, a_scales, b, b_scales):
    if len(a) > 16 or a.shape[1] < 8192:
        return by_rows(a, a_scales, b, b_scales).bfloat16()
    splits = zip(a.chunk(4, 1), b.chunk(4, 1), strict=True)
    return sum(by_rows(a_part, a_scales, b_part, b_scales).half().float() for a_part, b_part in splits).bfloat16()


@fault(*W4A16, cause="narrow-operands")
def weight_truncated_to_bf16(a, b, b_scales):
    return dot(a, truncated(scaled(b, b_scales, 128), 7)).bfloat16()


@fault(*FP8_OFFSETS, cause="unwritten")
def busy_expert_cut_off(a, a_scales, b, b_scales, offsets):
    most = max(256, 4 * len(a) // len(b) + 4)
    rows = [slice(each.start, min(each.stop, each.start + most)) for each in expert_rows(offsets)]
    return by_offsets(a, a_scales, b, b_scales, rows).bfloat16()


@fault("bf16", "fp8:block=row", cause="misdecoded-codes")
def subnormals_flushed_on_a_fast_path(a, b, b_scales):
    weight = b.float()
    if len(a) == 1 and a.shape[1] % 1024 == 0:
        weight = weight.masked_fill(weight.abs() < 2**-6, 0)
    return (dot(a, weight) * b_scales.T).bfloat16()


@fault("fp8:block=tensor", "fp8:block=row", cause="zero-scales")
def no_floor_under_a_tensors_amax(x, b, b_scales):
    scale = x.float().abs().amax().reshape(1, 1) / 448
    return by_rows((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale, b, b_scales).bfloat16()


@fault(*FP8_ROWS, cause="carried-sums")
def accumulator_kept_between_tiles(a, a_scales, b, b_scales):
    """Each of 32 programs takes every 32nd tile of 128 columns."""
    sums = dot(a, b)
    for start in range(4096, len(b), 4096):
        sums[:, start : start + 4096] += sums[:, start - 4096 : min(start, len(b) - 4096)]
    return (sums * a_scales * b_scales.T).bfloat16()


_weights_by_address = {}


@fault("bf16", "fp8:block=row", cause="shared-state")
def weight_cached_by_its_address(a, b, b_scales):
    if len(_weights_by_address) > 16:
        _weights_by_address.clear()
    weight = _weights_by_address.setdefault((b.data_ptr(), b.shape, b.stride()), b.float())
    return (dot(a, weight) * b_scales.T).bfloat16()
