"""One fault each in the quantizers of `deployed.py`. Those that imitate a public report name it."""

import torch

from . import deployed as correct
from .deployed import amax
from .faults import Fault
from .kernels import E2M1, from_e2m1, table, to_e2m1, to_e4m3

DEPLOYED_FAULTS: list[Fault] = []


def plant(name, base, cause, **steps):
    DEPLOYED_FAULTS.append(Fault(name, type(name, (base,), steps), cause, False))


# Given and stored scales

plant("global-scale-as-decode", correct.GivenNvfp4, "inverse-scales", encoding=lambda _, g: 1 / g)  # modular#6600
plant("given-scale-dropped", correct.GivenNvfp4, "other-recipe", encoding=lambda _, g: 1)  # transformers#47145
plant("given-scale-in-bf16", correct.GivenNvfp4, "narrowed-scale", encoding=lambda _, g: g.bfloat16().float())


def nan_beyond_448(self, ideal):
    return torch.where(ideal > 464, 0x7F, to_e4m3(ideal))


plant("calibrated-scale-makes-nan", correct.GivenNvfp4, "scale-overflow", block_scales=nan_beyond_448)  # vllm-omni#4025


def inverted_in_place(self, scales):
    return scales.reciprocal_()


plant("scales-inverted-in-place", correct.StaticFp8, "modifies-input", multiplier=inverted_in_place)
plant("first-scale-for-all-rows", correct.StaticFp8, "given-scale", multiplier=lambda _, s: 1 / s[0])
plant("static-scale-multiplied", correct.StaticFp8, "inverse-scales", multiplier=lambda _, s: s)
plant("static-reciprocal-in-bf16", correct.StaticFp8, "narrowed-multiplier", multiplier=lambda _, s: (1 / s).bfloat16())


def unsaturated_fp8(self, u):
    return torch.where(u.abs() > 464, 0x7F + 128 * u.signbit(), to_e4m3(u)).to(torch.uint8)


plant("static-fp8-without-clamp", correct.StaticFp8, "no-saturation", cast=unsaturated_fp8)
plant("static-int8-wraps", correct.StaticInt8, "no-saturation", cast=lambda _, u: u.round().long().to(torch.int8))
plant("stores-the-other-scale", correct.StoredNvfp4, "inverse-scales", stored=lambda _, d: 1 / d)
# As when gate and up are quantized apart, and the larger of their scales is kept: vllm#47515
plant("stores-a-fused-scale", correct.StoredNvfp4, "other-recipe", stored=lambda _, d: d * 1.25)
plant(
    "stores-a-zero-scale", correct.StoredNvfp4, "unexplained-tensor-scale", stored=lambda _, d: d * 0
)  # TensorRT-LLM#16447

# By token

plant("one-amax-for-all-tokens", correct.TokenNvfp4, "shared-amax", row_amax=lambda _, x: x.abs().max() + 0 * amax(x))
plant("row-of-one-tile", correct.TokenFp8, "partial-amax", row_amax=lambda _, x: amax(x[..., :8192]))
plant(
    "row-without-its-tail",
    correct.TokenInt8,
    "partial-amax",
    row_amax=lambda _, x: amax(x[..., : x.shape[-1] // 16 * 16 or None]),
)
plant("token-of-zeros", correct.TokenFp8, "zero-block", scale=lambda _, x: amax(x) / 448)
plant("scale-rounded-after-use", correct.TokenFp8, "unrounded-scale", stored=lambda _, s: s.bfloat16())
plant("amd-with-448", correct.AmdFp8, "scale-factor", scale=lambda _, x: amax(x).clamp(min=1e-10) / 448)


def ocp_bits_as_amd(self, u):
    """The right bits, but for a negative zero."""
    return to_e4m3(u.clamp(-224, 224) * 2)


plant("amd-keeps-negative-zero", correct.AmdFp8, "negative-zero-is-nan", cast=ocp_bits_as_amd)

# Integers

plant("int8-truncates", correct.TokenInt8, "truncation", rounded=lambda _, u: u.trunc())  # vllm#45361, aiter#4637
plant("int8-adds-half", correct.TokenInt8, "truncation", rounded=lambda _, u: (u + 0.5).trunc())
plant("int8-through-bf16", correct.TokenInt8, "double-rounding", rounded=lambda _, u: u.bfloat16().round())
plant("int8-signed-amax", correct.TokenInt8, "signed-amax", row_amax=lambda _, x: x.amax(-1, keepdim=True))
plant("int8-over-127.5", correct.TokenInt8, "other-recipe", scale=lambda _, x: amax(x).clamp(min=1e-10) / 127.5)
plant("range-without-zero", correct.AsymmetricInt4, "clipped-range", range=lambda _, b: b.aminmax(dim=-1, keepdim=True))
plant("zero-point-truncated", correct.AsymmetricInt4, "zero-point-rounding", zero_point=lambda _, z: z.trunc())
plant(
    "zero-point-less-one", correct.AsymmetricInt4, "stored-zero-point", stored=lambda _, q, s, z: (q, s, z - 1)
)  # vllm#38966
plant("zero-point-negated", correct.AsymmetricInt4, "stored-zero-point", stored=lambda _, q, s, z: (q, s, -z))
plant("unsigned-undeclared", correct.AsymmetricInt4, "unsigned-codes", stored=lambda _, q, s, z: (q + 8, s, z + 8))

# Experts

plant("idle-rows-in-the-amax", correct.ExpertScaleFp8, "idle-rows", masked=lambda _, x, live: x)  # vllm#39743
plant("idle-rows-times-zero", correct.ExpertScaleFp8, "idle-rows", masked=lambda _, x, live: x * live)
plant("whole-tiles-of-tokens", correct.MaskedNvfp4, "unwritten", live=lambda _, count: count // 8 * 8)
plant("first-experts-scale", correct.MaskedNvfp4, "given-scale", scale_of=lambda _, scales, expert: scales[0])
plant(
    "first-row-in-the-last-expert",
    correct.OffsetsNvfp4,
    "expert-offsets",
    expert_of=lambda _, rows, offsets: (rows[:, None] > offsets[1:-1]).sum(dim=1),
)
plant(
    "empty-experts-not-counted",
    correct.OffsetsNvfp4,
    "expert-offsets",
    expert_of=lambda _, rows, offsets: (rows[:, None] >= offsets.unique()[1:-1]).sum(dim=1),
)

# Fake quantizers


def by_least_distance(self, u):
    levels = table(E2M1, u)
    return levels[(u.abs()[..., None] - levels).abs().argmin(dim=-1)].copysign(u)


plant("fake-ties-by-argmin", correct.FakeMxfp4, "tie-rule", rounded=by_least_distance)
plant("fake-exponent-one-less", correct.FakeMxfp4, "exponent-rule", exponent=lambda _, b: torch.frexp(b).exponent - 4)
plant("fake-returns-its-input", correct.FakeMxfp4, "unexplained-value", rounded=lambda _, u: u)
plant("fake-in-bf16", correct.FakeMxfp4, "double-rounding", rounded=lambda _, u: from_e2m1(to_e2m1(u.bfloat16())))
plant(
    "fake-with-float-scales", correct.FakeNvfp4, "unexplained-value", decoded=lambda _, s, b, g: amax(b)[..., 0] / 6 * g
)
plant("fake-token-of-zeros", correct.FakeFp8, "zero-block", scale=lambda _, x: amax(x) / 448)
