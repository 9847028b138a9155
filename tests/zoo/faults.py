"""Quantizers with one planted fault each, and the cause that `samebits check` must name."""

import itertools
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from .kernels import (
    E2M1,
    NF4,
    FourOverSix,
    Fp8,
    Fp8Pow2,
    Kernel,
    Mxfp4,
    Mxfp8,
    Nf4,
    Nvfp4,
    Nvfp4Packed,
    from_e4m3,
    table,
    to_e2m1,
    to_e4m3,
    two_to,
)


@dataclass(frozen=True)
class Fault:
    name: str
    kernel: type[Kernel]
    cause: str
    needs_gpu: bool

    def options(self):
        kernel = self.kernel()
        return kernel.options | ({"dequantize": kernel.dequantize} if hasattr(kernel, "dequantize") else {})


FAULTS: list[Fault] = []
_calls = itertools.count()


def plant(name, base, cause, needs_gpu=False, **steps):
    FAULTS.append(Fault(name, type(name, (base,), steps), cause, needs_gpu))


def changing(field, change):
    return lambda self, out, x: out | {field: change(out[field])}


def e2m1_by_midpoints(u, right):
    levels = table(E2M1, u)
    return (
        torch.bucketize(u.abs().contiguous(), (levels[1:] + levels[:-1]) / 2, right=right).byte()
        + 8 * u.signbit().byte()
    )


def e4m3_truncated(u):
    codes = to_e4m3(u)
    return codes - (from_e4m3(codes).abs() > u.abs()).byte()


# Scale underflow and subnormals


def guard_on_amax_only(self, blocks, scales):
    s = (scales.int() << 23).view(torch.float32)
    return torch.where(self.block_amax(blocks) != 0, blocks / s, 0)


def subnormals_misdecoded(self, blocks, scales):
    s = (1 + (scales & 7) / 8) * two_to((scales >> 3).int() - 7)
    return torch.where(scales > 0, blocks / (s / self.g), 0)


def spill_into_neighbour(self, out, x):
    return out | {"scales": out["scales"] | pad((out["scales"] == 0).byte(), (1, -1)) << 6}


def decode_by_shift(self, q):
    scales = (q["scales"].int() << 23).view(torch.float32).repeat_interleave(32, dim=1)
    return from_e4m3(q["codes"]) * scales[:, : q["codes"].shape[1]]


def floor_by_contiguity(self, x):
    self.scale = lambda b: b.clamp(min=1e-10 if x.is_contiguous() else 1e-4) / 448
    return Fp8.read(self, x)


plant("mx-reciprocal-overflows", Mxfp8, "scale-underflow", scaled=guard_on_amax_only)
plant("subnormal-scale-misdecoded", Nvfp4, "subnormal-scale", scaled=subnormals_misdecoded)
plant(
    "subnormal-scale-flushed", Nvfp4, "subnormal-scale", scale=lambda k, b: Nvfp4.scale(k, b) * (b / 6 * k.g >= 2**-6)
)
plant("tiny-scale-spills", Mxfp8, "neighbours", finish=spill_into_neighbour)
plant("decoder-shifts-the-byte", Mxfp8, "decode-e8m0", dequantize=decode_by_shift)
plant("floor-depends-on-strides", Fp8, "strides", read=floor_by_contiguity)
plant("byte-0-halved", Mxfp4, "byte-0-scale", scaled=lambda k, x, s: x / two_to(s.int().clamp(min=1) - 127))
plant(
    "multiplier-overflows",
    Fp8,
    "scale-underflow",
    scale=lambda k, b: torch.where(b > 0, b / 448, 1),
    scaled=lambda k, x, s: x * (1 / s),
)
plant("epsilon-too-large", Fp8, "large-epsilon", scale=lambda k, b: b.clamp(min=1e-2) / 448)

# Zero blocks

plant("no-epsilon", Fp8, "zero-block", scale=lambda k, b: b / 448)
plant(
    "stand-in-scale-overflows",
    Nvfp4,
    "zero-block",
    scale=lambda k, b: torch.where(b == 0, torch.where(k.g > 464, 127, to_e4m3(k.g)), Nvfp4.scale(k, b)),
)
plant("zero-tensor-unguarded", Nvfp4, "zero-tensor", tensor_scale=lambda k, amax: torch.full_like(amax, 2688) / amax)

# Operation order, beyond what float32 explains

plant("multiplier-in-bf16", Fp8, "narrowed-multiplier", scaled=lambda k, x, s: x * (1 / s).bfloat16().float())
plant("scale-in-bf16", Fp8, "narrowed-scale", scale=lambda k, b: Fp8.scale(k, b).bfloat16().float())
plant(
    "errors-compared-in-bf16",
    FourOverSix,
    "narrowed-error",
    prefers_four=lambda k, four, six: four.bfloat16() < six.bfloat16(),
)

# Ties and double rounding

plant("ties-away", Mxfp4, "tie-rule", cast=lambda k, u: e2m1_by_midpoints(u, right=True))
plant("ties-toward-zero", Nvfp4, "tie-rule", cast=lambda k, u: e2m1_by_midpoints(u, right=False))
plant("e4m3-through-fp16", Mxfp8, "double-rounding", cast=lambda k, u: to_e4m3(u.half().float()))
plant("e2m1-through-bf16", Nvfp4, "double-rounding", cast=lambda k, u: to_e2m1(u.bfloat16().float()))
plant("elements-truncated", Fp8, "truncation", cast=lambda k, u: e4m3_truncated(u))
plant("scale-truncated", Nvfp4, "scale-rounding", scale=lambda k, b: e4m3_truncated(b / 6 * k.g))
plant("input-through-bf16", Mxfp4, "narrowed-input", read=lambda k, x: Mxfp4.read(k, x.bfloat16()))
plant("subnormal-elements-flushed", Mxfp8, "subnormal-elements", cast=lambda k, u: to_e4m3(u * (u.abs() >= 2**-6)))
plant(
    "codebook-entry-below",
    Nf4,
    "truncation",
    cast=lambda k, u: (torch.bucketize(u, table(NF4, u), right=True) - 1).clamp(min=0).byte(),
)

# The scale's exponent

plant(
    "exponent-floored", Mxfp4, "exponent-rule", exponent=lambda k, b: torch.frexp(b.clamp(min=1e-38) / 6).exponent - 1
)
plant("exponent-to-nearest", Mxfp8, "exponent-rule", exponent=lambda k, b: torch.log2(b.clamp(min=1e-38) / 448).round())
plant(
    "exponent-raised-when-exact",
    Mxfp8,
    "exponent-rule",
    exponent=lambda k, b: torch.frexp(b.clamp(min=1e-38) / 448).exponent,
)
plant("power-by-exp", Fp8Pow2, "not-a-power-of-two", scale=lambda k, b: torch.exp(Fp8Pow2.scale(k, b).log()))
plant("another-rule", Mxfp8, "other-recipe", recipe="mxfp8:rule=floor")
plant("exponent-bias-off", Mxfp4, "scale-bias", finish=changing("scales", lambda scales: scales + 1))

# Padding and unwritten memory


def skips_zero_blocks(self, out, x):
    live = out["scales"] > 0
    return out | {"scales": torch.where(live, out["scales"], torch.empty_like(out["scales"]))}


plant("padding-from-empty", Nvfp4Packed, "stale-padding", blank=lambda k, size, like: like.new_empty(size))
plant("zero-blocks-unwritten", Nvfp4, "unwritten", finish=skips_zero_blocks)

# Tails


def drops_last_rows(self, out, x):
    if len(out["scales"]) > 256:
        out["scales"][len(out["scales"]) // 256 * 256 :] = 0
    return out


def tail_lanes_store(self, out, x):
    out["scales"][: -len(out["scales"]) % 32, 1:] = 1e-10 / 448
    return out


plant("rows-past-the-last-tile", Mxfp8, "tail", finish=drops_last_rows)
plant("masked-lanes-store-scales", Fp8, "tail", finish=tail_lanes_store)
plant("short-block-reads-on", Nf4, "tail", padded=lambda k, m: pad(m, (0, -m.shape[1] % 64), value=100))

# Strides and offsets

plant(
    "strides-ignored",
    Nf4,
    "strides",
    __call__=lambda k, x: Nf4.__call__(k, x.as_strided((x.numel(),), (1,)).view(x.shape)),
)
plant(
    "row-stride-ignored",
    Fp8,
    "strides",
    read=lambda k, x: Fp8.read(k, x.as_strided(x.shape, (x.shape[1], 1)) if x.ndim == 2 and x.stride(1) == 1 else x),
)
plant(
    "storage-offset-ignored",
    Mxfp4,
    "storage-offset",
    read=lambda k, x: Mxfp4.read(k, x.as_strided(x.shape, x.stride(), 0)),
)

# Index overflow, at 16 bits so that a CPU reaches it


def index_wraps(self, x):
    return Mxfp8.read(self, x.flatten()[torch.arange(x.numel(), device=x.device) % 2**16].view(x.shape))


plant("index-wraps", Mxfp8, "index-overflow", read=index_wraps)

# Packing and layouts


def swapped_pairs(codes):
    return pad(codes, (0, codes.shape[-1] % 2)).unflatten(-1, (-1, 2)).flip(-1).flatten(-2)[..., : codes.shape[-1]]


def swizzled_in_place(self, out, x):
    if out["scales"].shape[0] % 128 or out["scales"].shape[1] % 4:
        raise NotImplementedError("takes whole tiles")
    return out | {"scales": Nvfp4Packed().finish(out, x)["scales"]}


def byte_not_reset(codes):
    return codes | pad(codes, (2, 0))[..., :-2]


plant("nibbles-swapped", Nvfp4, "nibble-order", finish=changing("codes", swapped_pairs))
plant("packed-byte-not-reset", Nf4, "stray-bits", finish=changing("codes", byte_not_reset))
plant("scales-swizzled", Nvfp4, "swizzled-scales", finish=swizzled_in_place)
plant("scales-transposed", Fp8, "transposed-scales", finish=changing("scales", lambda s: s.T.reshape(s.shape)))
plant("scales-off-by-one", Mxfp8, "shifted-scales", finish=changing("scales", lambda scales: scales.roll(1)))
plant("scales-inverted", Fp8, "inverse-scales", finish=changing("scales", torch.reciprocal))

# Streams, which only a GPU shows


def on_another_stream(self, x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        out = Fp8.__call__(self, x)
        torch.cuda.current_stream().synchronize()
    return out


def on_own_stream(self, x):
    self.stream = getattr(self, "stream", None) or torch.cuda.Stream()
    with torch.cuda.stream(self.stream):
        out = Fp8.__call__(self, x)
    self.stream.synchronize()
    return out


def not_waited_for(self, x):
    self.stream = getattr(self, "stream", None) or torch.cuda.Stream()
    self.stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(self.stream):
        return Fp8.__call__(self, x)


plant("output-not-waited-for", Fp8, "stream", needs_gpu=True, __call__=not_waited_for)
plant("default-stream", Fp8, "stream", needs_gpu=True, __call__=on_another_stream)
plant("pool-stream", Fp8, "stream", needs_gpu=True, __call__=on_own_stream)

# Races and state


def loses_a_store_now_and_then(self, out, x):
    if next(_calls) % 7 == 3:
        out["codes"][..., :32] = 0
    return out


def amax_never_reset(self, blocks):
    self.seen = torch.maximum(blocks.abs().max().nan_to_num(0, 0), getattr(self, "seen", blocks.new_zeros(())))
    return self.seen


def reuses_its_output(self, out, x):
    kept = vars(self).setdefault("buffers", {}).setdefault(x.shape, out["codes"])
    return out | {"codes": kept.copy_(out["codes"])}


plant("race", Mxfp8, "nondeterministic", finish=loses_a_store_now_and_then)
plant("amax-never-reset", Nvfp4, "stale-amax", tensor_amax=amax_never_reset)
plant("output-buffer-reused", Fp8, "shared-state", finish=reuses_its_output)
plant("scales-its-input-in-place", Fp8, "modifies-input", finish=lambda k, out, x: (x.mul_(0.5), out)[1])

# Saturation and NaN


def e2m1_overflows(u):
    return torch.where(u.abs() >= 7, 8, to_e2m1(u))


def nan_reaches_the_row(self, blocks):
    b = Mxfp8.block_amax(self, blocks)
    return b + 0 * b.amax(dim=1, keepdim=True)


plant(
    "e4m3-overflows-to-nan",
    Mxfp8,
    "no-saturation",
    recipe="mxfp8",
    exponent=lambda k, b: Mxfp4.exponent(k, b) - 6,
    cast=lambda k, u: torch.where(u.abs() > 464, 127, to_e4m3(u)),
)
plant("e2m1-overflows-to-zero", Nvfp4, "no-saturation", cast=lambda k, u: e2m1_overflows(u))
plant("nan-reaches-the-row", Mxfp8, "non-finite-spreads", block_amax=nan_reaches_the_row)

# Codes made with another scale than the stored one


def unrounded(self, blocks, scales):
    return (blocks * 6 / self.block_amax(blocks)).nan_to_num(0)


plant("unrounded-scale", Nvfp4, "unrounded-scale", scaled=unrounded)
plant("divides-by-the-byte", Mxfp4, "scale-byte-as-value", scaled=lambda k, x, s: x / s.float())

# Dtypes misread


def fp16_read_as_bf16(self, x):
    return Mxfp8.read(self, x.view(torch.bfloat16) if x.dtype == torch.float16 else x)


plant(
    "tensor-scale-in-bf16",
    Nvfp4,
    "narrowed-scale",
    tensor_scale=lambda k, amax: Nvfp4.tensor_scale(k, amax).clamp(max=1e38).bfloat16().float(),
)
plant("fp16-read-as-bf16", Mxfp8, "input-dtype", read=fp16_read_as_bf16)

# amax

plant("block-amax-signed", Mxfp4, "signed-amax", block_amax=lambda k, x: x.amax(dim=-1, keepdim=True).clamp(min=0))
plant("block-amax-misses-a-lane", Fp8, "partial-amax", block_amax=lambda k, x: Fp8.block_amax(k, x[..., :-1]))
plant("tensor-amax-signed", Nvfp4, "signed-amax", tensor_amax=lambda k, x: x.max())
plant("tensor-amax-misses-a-row", Nvfp4, "partial-amax", tensor_amax=lambda k, x: x[: max(len(x) - 1, 1)].abs().max())
plant("amax-holds-the-scale", Nvfp4, "amax-is-scale", finish=changing("amax", lambda amax: amax / 2688))

# Constants

plant("fnuz-largest", Fp8, "scale-factor", scale=lambda k, b: b.clamp(min=1e-10) / 240)
plant("clamped-at-240", Fp8, "early-saturation", cast=lambda k, u: to_e4m3(u.clamp(-240, 240)))
plant("amax-capped", Fp8, "scale-cap", scale=lambda k, b: b.clamp(1e-10, 1200) / 448)
plant("epsilon-added", Fp8, "added-epsilon", scale=lambda k, b: (b + 1e-6) / 448)
plant("scale-through-bf16", Nvfp4, "narrowed-scale", scale=lambda k, b: to_e4m3((b / 6 * k.g).bfloat16().float()))
plant("sign-dropped", Mxfp4, "sign", cast=lambda k, u: to_e2m1(u.abs()))

# Four-over-six

plant("never-four", FourOverSix, "selection", prefers_four=lambda k, four, six: four < 0)
plant(
    "selects-by-mae",
    FourOverSix,
    "other-recipe",
    error=lambda k, difference: difference.abs().sum(dim=-1, keepdim=True),
)
