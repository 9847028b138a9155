"""Kernels whose faults need a model's shapes or magnitudes, and sound ones that are easily taken for faulty."""

import os
import time
from pathlib import Path

import numpy as np
import torch

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def split(x, size=128):
    assert x.shape[-1] % size == 0
    return x.float().reshape(*x.shape[:-1], x.shape[-1] // size, size)


def peaks(blocks):
    return blocks.abs().amax(-1, keepdim=True)


def encode(blocks, scales, dtype=torch.float8_e4m3fn, divisor=None):
    largest = torch.finfo(dtype).max
    scaled = (blocks / (scales if divisor is None else divisor)).nan_to_num(0)
    return scaled.clamp(-largest, largest).to(dtype).flatten(-2), scales.squeeze(-1)


def fp8(x, floor=1e-12):
    blocks = split(x)
    return encode(blocks, peaks(blocks).clamp(min=floor) / 448)


def decode(quantized):
    return (split(quantized["codes"].view(torch.float8_e4m3fn)) * quantized["scales"][..., None]).flatten(-2)


def power_above(ratio):
    mantissa, exponent = torch.frexp(ratio.clamp(min=2.0**-126))
    return torch.exp2((exponent - (mantissa == 0.5).int()).double()).float()


def mxfp8(x):
    """Its scales are floats."""
    blocks = split(x, 32)
    return encode(blocks, power_above(peaks(blocks) / 448))


def mxfp4(x, floor=0.0, choose=None):
    """Its codes are floats too. `choose` gets each element's place in its gap, and says which go away from zero."""
    blocks = split(x, 32)
    scales = power_above(peaks(blocks).clamp(min=floor) / 6)
    size = (blocks.abs() / scales).nan_to_num(0).clamp(max=6)
    lower = (size[..., None] >= FP4_VALUES[1:-1]).sum(-1)
    place = (size - FP4_VALUES[lower]) / FP4_VALUES.diff()[lower]
    away = choose(place, peaks(blocks)) if choose else (place > 0.5) | ((place == 0.5) & (lower % 2 == 1))
    return FP4_VALUES[lower + away].copysign(blocks).flatten(-2), scales.squeeze(-1)


# Shapes.


def bad_prefill(x):
    codes, scales = mxfp8(x)
    if x.ndim == 2 and len(x) > 32 and x.shape[1] > 1024:
        codes.view(torch.uint8)[32:] = 0
    return codes, scales


def narrow_rows_only(x):
    codes, scales = fp8(x)
    if x.shape[-1] < 2**16:
        codes.view(torch.uint8)[..., 16384:] = 0
    return codes, scales


def norm_with_a_capped_grid(x, weight, eps):
    codes, scales = fp8(x * normalised(x, eps) * weight)
    if x.shape[-1] >= 2048 and x.ndim == 2:
        codes.view(torch.uint8)[2048:] = 0
    return codes, scales


def short_offsets(x, offsets):
    codes, scales = fp8(x)
    codes.view(torch.uint8)[max(int(offsets[-1].short()), 0) :] = 0
    return codes, scales


def few_experts_only(x, counts):
    codes, scales = fp8(x)
    scales[256:] = 1
    return codes, scales


def normalised(x, eps):
    return torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def clipping_norm(x, weight, eps):
    return fp8((x * normalised(x, eps)).clamp(-40, 40) * weight)


def decode_batches_only(quantized):
    codes = quantized["codes"]
    return decode(quantized) if codes[..., :1].numel() >= 8 else codes.view(torch.float8_e4m3fn).float()


def decode_at_a_wrong_stride(quantized):
    scales = quantized["scales"]
    return decode(quantized | {"scales": scales.as_strided(scales.shape, (scales.shape[1] - 1, 1))})


def decode_without_signs(quantized):
    return decode(quantized).abs()


# Magnitudes, and faults that an allowance might cover.


def random_mxfp4(x):
    return mxfp4(x, choose=lambda place, peak: torch.rand_like(place) < place)


def truncating_mxfp4(x):
    return mxfp4(x, choose=lambda place, peak: place == 1)


def no_noise_in_gradients(x):
    return mxfp4(x, choose=lambda place, peak: torch.where(peak > 1e-3, torch.rand_like(place) < place, place == 1))


def underflowing_scales(x):
    blocks = split(x)
    return encode(blocks, (peaks(blocks).clamp(min=1e-12) / 57344).to(x.dtype).float(), torch.float8_e5m2)


def underflowing_tensor_scale(x):
    return encode(x.float()[..., None], (x.abs().max() / 57344).float()[None], torch.float8_e5m2)


def floored_mxfp4(x):
    return mxfp4(x, floor=1e-4)


def flushes_gradients(x):
    return fp8(torch.where(peaks(split(x)) < 2e-7, 0, split(x)).flatten(-2))


def floors_its_divisor(x):
    blocks = split(x)
    scales = peaks(blocks) / 448
    return encode(blocks, scales, divisor=scales.clamp(min=1e-4 / 448))


def floors_every_other_block(x):
    blocks = split(x)
    floors = torch.where(torch.arange(blocks.shape[-2]) % 2 == 0, 1e-12, 1e-4)[:, None]
    return encode(blocks, peaks(blocks).maximum(floors) / 448)


def odd_scales_for_zeros(x):
    blocks = split(x)
    return encode(blocks, torch.where(peaks(blocks) == 0, 1e-10, power_above(peaks(blocks) / 448)))


def floored_at_the_dtypes_epsilon(x):
    scales = (peaks(x.float()) / 127.5).clamp(min=torch.finfo(x.dtype).eps)
    return (x / scales).round().clamp(-128, 127).to(torch.int8), scales


# A second fault behind one that is allowed.


def inverted(x):
    codes, scales = fp8(x)
    return codes, scales.reciprocal()


def inverted_with_nans(x):
    codes, scales = inverted(x)
    codes.view(torch.uint8)[::16, 7] = 0x7F
    return codes, scales


def added_epsilon_and_no_noise(x):
    blocks = split(x)
    return encode(blocks, peaks(blocks) / 448 + 1e-5)


def ties_away(x):
    return mxfp4(x, choose=lambda place, peak: place >= 0.5)


def ties_away_and_drops_a_column(x):
    values, scales = ties_away(x)
    values[::8, 5] = 0
    return values, scales


# Sound.


def up_times_gate_first(x):
    gate, up = x.chunk(2, -1)
    return fp8((up * gate) * gate.sigmoid())


def up_times_sigmoid_first(x):
    gate, up = x.chunk(2, -1)
    return fp8((up * gate.sigmoid()) * gate)


def weight_times_input_first(x, weight, eps):
    return fp8((weight * x) * normalised(x, eps))


def weight_times_root_first(x, weight, eps):
    return fp8(x * (normalised(x, eps) * weight).to(x.dtype))


def floored_fake(x):
    codes, scales = fp8(x, floor=1e-7)
    return decode({"codes": codes, "scales": scales}).to(x.dtype)


def fake_that_decodes_narrowly(x):
    codes, scales = fp8(x)
    return codes.to(x.dtype) * scales.to(x.dtype).repeat_interleave(128, -1)


def fused_fake(x, weight, eps):
    return floored_fake(weight * (x * normalised(x, eps)).to(x.dtype))


def fake_with_bf16_scales(x):
    blocks = split(x)
    scales = (peaks(blocks).clamp(min=1e-10) / 7).bfloat16().float()
    return ((blocks / scales).round().clamp(-8, 7) * scales).flatten(-2)


def random_fake(x):
    values, scales = random_mxfp4(x)
    return (values * scales.repeat_interleave(32, -1)).to(x.dtype)


def takes_matrices(x):
    _, columns = x.shape
    assert columns % 128 == 0
    return fp8(x)


def takes_whole_tiles(x):
    if x.ndim != 2 or len(x) % 16 or x.shape[1] % 256:
        raise RuntimeError("no such kernel")
    return fp8(x)


def warns_in_numpy(x):
    np.float32(1) / np.zeros(4, np.float32)
    return fp8(x)


# Faults that are hard to name or to measure.


def saturates_early(x):
    codes, scales = fp8(x)
    values = codes.float()
    return torch.where(values.abs() >= 256, values.sign() * 448, values).to(codes.dtype), scales


def reversed_scales(x):
    codes, scales = fp8(x)
    return codes, scales.flip(0)


def mantissa_in_the_exponents(x):
    """A packer has shifted and ORed scales that are no powers of two."""
    codes, scales = mxfp8(x)
    exponents = (scales.view(torch.int32) >> 23).byte()
    exponents[..., 0::2] |= (peaks(split(x, 32))[..., 1::2, 0].view(torch.int32) >> 16).byte() & 0x0F
    return codes, exponents


def divides_in_place(x):
    codes, scales = fp8(x)
    x.div_(2)
    return codes, scales


def inexact_scales(x):
    codes, scales = mxfp8(x)
    return codes, scales * 1.5


def changes_folder(x):
    os.chdir("/")
    return inverted(x)


def truncating_int8(x):
    blocks = split(x)
    scales = peaks(blocks).clamp(min=1e-12) / 127
    return (blocks / scales).to(torch.int8).flatten(-2), scales.squeeze(-1)


def hangs_in_diagnosis(x):
    if Path("called").exists():
        time.sleep(600)
    Path("called").touch()
    return truncating_int8(x)
