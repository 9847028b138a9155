"""Models of twenty publicly reported faults, each with the cause that `samebits check` should name and no other."""

import itertools

import torch
from torch.nn.functional import pad

from .faults import Fault, changing, swapped_pairs
from .kernels import (
    E2M1,
    Fp8,
    Fp8Pow2,
    Mxfp4,
    Mxfp8,
    Nf4,
    Nvfp4,
    Nvfp4Packed,
    from_e2m1,
    from_e4m3,
    table,
    to_e4m3,
    two_to,
)

FIELD_FAULTS: list[Fault] = []
_calls = itertools.count()


def plant(name, base, cause, **steps):
    FIELD_FAULTS.append(Fault(name, type(name, (base,), steps), cause, needs_gpu=False))


def per_element(scales, codes, width):
    return scales.repeat_interleave(width, dim=1)[:, : codes.shape[1]]


# flashinfer#3932: without fast math, everything quantized to zero.
plant("all-codes-zero", Nvfp4, "zeroed", cast=lambda k, u: torch.zeros_like(u, dtype=torch.uint8))


# DeepGEMM#337: the packer of exponents did not mask mantissas, which bled into the next byte.
def mantissa_bleeds(self, blocks):
    out = Mxfp8.quantize(self, blocks)
    mantissa = (self.block_amax(blocks).view(torch.int32) >> 21 & 3).byte()
    return out | {"scales": out["scales"] | pad(mantissa, (0, 0, -1, 1))}


plant("mantissa-bleeds", Mxfp8, "stray-bits", quantize=mantissa_bleeds)

# sglang#33541: a loader converted E8M0 scales by value.
plant(
    "decoder-takes-byte-as-value",
    Mxfp4,
    "scale-byte-as-value",
    dequantize=lambda k, q: from_e2m1(q["codes"]) * per_element(q["scales"].float(), q["codes"], 32),
)


# kernels-community#680: no epsilon, here for a whole tensor.
def per_tensor_unguarded(self, x):
    if not x.numel():
        raise NotImplementedError("takes no empty tensor")
    scale = x.abs().max().float() / 448
    return {"codes": to_e4m3(x.float() / scale), "scales": scale}


plant("tensor-without-epsilon", Fp8, "zero-block", recipe="fp8:block=tensor", __call__=per_tensor_unguarded)


# triton#11753: before Ada, E5M2 added half a step and cut the rest off.
def e5m2_adds_half(self, u):
    bits = (u.clamp(-57344, 57344).view(torch.int32) + 2**20) & -(2**21)
    return torch.where(u.abs() < 2**-14, u, bits.view(torch.float32)).to(torch.float8_e5m2).view(torch.uint8)


plant("e5m2-ties-up", Mxfp8, "tie-rule", recipe="mxfp8:rule=rceil,element=e5m2", largest=57344, cast=e5m2_adds_half)


# ROCm/llvm-project#3275, triton#9808: the carry out of the mantissa was lost.
def carry_lost(self, u):
    codes = to_e4m3(u)
    carried = (codes & 7 == 0) & (codes & 0x78 > 8) & (from_e4m3(codes).abs() > u.abs())
    return codes - 8 * carried.byte()


plant("carry-lost", Fp8, "lost-carry", cast=carry_lost)

# mlx#4353: a power-of-two scale was rounded to nearest.
plant(
    "pow2-to-nearest",
    Fp8Pow2,
    "exponent-rule",
    scale=lambda k, b: two_to(torch.log2(b.clamp(min=1e-4) / 448).round().nan_to_num(0, 127)),
)


# sglang#9346: the rows' padding was zeroed, and the columns' came from torch.empty.
def columns_left_stale(self, out, x):
    rows, across = out["scales"].shape
    wide = out["scales"].new_empty(rows, across + -across % 4)
    wide[:, :across] = out["scales"]
    return Nvfp4Packed.finish(self, out | {"scales": wide}, x)


plant("column-padding-stale", Nvfp4Packed, "stale-padding", finish=columns_left_stale)


# ao#4627: the tile was assumed to divide the rows, so the last tile's extra rows landed on the first.
def last_tile_wraps(self, out, x):
    rows = len(out["scales"])
    if rows > 256:
        out["scales"][: -rows % 256] = 0
    return out


plant("last-tile-wraps", Mxfp8, "tail", finish=last_tile_wraps)


# bitsandbytes#1884: with an odd count, the last element was lost.
def odd_element_lost(self, out, x):
    if x.numel() % 2:
        out["codes"][0, -1] = 0
    return out


plant("odd-element-lost", Nf4, "tail", finish=odd_element_lost)


# FBGEMM#2919: a contiguous output was written with the input's strides.
def written_with_input_strides(self, out, x):
    if x.ndim == 2 and x.stride(0) == 1:
        return out | {"codes": out["codes"].T.reshape(x.shape)}
    return out


plant("output-has-input-strides", Fp8, "strides", finish=written_with_input_strides)


# flashinfer#3743: the base offsets of the last groups wrapped. At 17 bits here, so that a CPU reaches it.
def row_offset_wraps(self, x):
    matrix = Mxfp4.read(self, x)
    starts = torch.arange(len(matrix), device=x.device) * matrix.shape[1] % 2**17
    return matrix.flatten()[starts[:, None] + torch.arange(matrix.shape[1], device=x.device)]


plant("row-offset-wraps", Mxfp4, "index-overflow", read=row_offset_wraps)

# ao#3123: the decoder took the first element from the other nibble.
plant(
    "decoder-swaps-nibbles",
    Nvfp4,
    "nibble-order",
    dequantize=lambda k, q: (
        from_e2m1(swapped_pairs(q["codes"])) * per_element(from_e4m3(q["scales"]), q["codes"], 16) * (q["amax"] / 2688)
    ),
)

# Model-Optimizer#2243: codes were made with the exact scale, and a rounded one was saved.
plant("saved-scale-rounded", Fp8, "unrounded-scale", finish=changing("scales", lambda s: s.bfloat16().float()))


# flashinfer#3497: a bf16 tensor scale was read as fp32, and every block scale came out zero.
def bf16_read_as_fp32(self, amax):
    bits = Nvfp4.tensor_scale(self, amax).clamp(max=1e38).bfloat16().view(torch.int16)
    return bits.int().view(torch.float32)


plant("tensor-scale-misread", Nvfp4, "zeroed-scales", tensor_scale=bf16_read_as_fp32)

# unsloth#6200, transformers#47145: a loader dropped the scales.
plant("decoder-drops-scales", Fp8, "missing-scale", dequantize=lambda k, q: from_e4m3(q["codes"]))


# vllm#47515: the two halves of a fused weight each had their own tensor scale, and one was kept.
def halves_scaled_apart(self, blocks):
    halves = [Nvfp4.quantize(self, half) for half in blocks.chunk(2)]
    joined = {key: torch.cat([half[key] for half in halves]) for key in ("codes", "scales")}
    return joined | {"amax": blocks.abs().max()}


plant("halves-scaled-apart", Nvfp4, "local-amax", quantize=halves_scaled_apart)


# vllm#45361: the cast truncated.
def e2m1_truncated(self, u):
    below = torch.bucketize(u.abs().nan_to_num(0).contiguous(), table(E2M1, u), right=True) - 1
    return below.byte() + 8 * u.signbit().byte()


plant("e2m1-truncated", Nvfp4, "truncation", cast=e2m1_truncated)


# sglang#29151: some slots for scales were never set.
def last_slots_unset(self, out, x):
    scales = torch.empty_like(out["scales"])
    scales[:, :-1] = out["scales"][:, :-1]
    return out | {"scales": scales}


plant("scale-slots-unset", Fp8, "unwritten", finish=last_slots_unset)


# TransformerEngine#2695: a misplaced fence let the amax miss some of the tensor, now and then.
def amax_races(self, blocks):
    return (blocks[:1] if next(_calls) % 5 == 2 else blocks).abs().max()


plant("amax-races", Nvfp4, "nondeterministic", tensor_amax=amax_races)
