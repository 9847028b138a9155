"""One fault each in the quantizers of `fused.py`."""

import itertools

import torch
from torch.nn import functional

from . import fused as correct
from .faults import Fault, e2m1_by_midpoints, e4m3_truncated
from .fused import butterflies, fp8_groups, mx, nvfp4, sylvester

FUSED_FAULTS: list[Fault] = []
_calls = itertools.count()


def plant(name, base, cause, **steps):
    FUSED_FAULTS.append(Fault(name, type(name, (base,), steps), cause, False))


def generator(seed, like):
    return torch.Generator(like.device).manual_seed(seed)


# SiLU-mul

plant("halves-swapped", correct.SiluUnfused, "swapped-halves", halves=lambda _, x: x.chunk(2, dim=-1)[::-1])
plant("halves-interleaved", correct.SiluNvfp4, "swapped-halves", halves=lambda _, x: (x[..., ::2], x[..., 1::2]))
plant("hard-sigmoid", correct.SiluFp8, "coarse-sigmoid", silu=lambda _, g: functional.hardswish(g))
plant(
    "tanh-in-11-bits",
    correct.SiluFp8,
    "coarse-sigmoid",
    silu=lambda _, g: g / 2 * (1 + torch.tanh(g / 2).half().float()),
)
plant("gelu-for-silu", correct.SiluFp8, "other-activation", silu=lambda _, g: functional.gelu(g, approximate="tanh"))
plant("exp-clamped", correct.SiluFp8, "clamped-gate", silu=lambda _, g: g * torch.sigmoid(g.clamp(-20, 20)))
plant(
    "amax-of-the-gate",
    correct.SiluFp8,
    "early-amax",
    quantize=lambda _, y, x: fp8_groups(y, seen=x.chunk(2, dim=-1)[0]),
)
plant(
    "amax-before-rounding",
    correct.SiluFp8,
    "mixed-placement",
    quantize=lambda _, y, x: fp8_groups(y.to(x.dtype), seen=y),
)
plant(
    "fused-ties-away",
    correct.SiluNvfp4,
    "tie-rule",
    quantize=lambda _, y, x: nvfp4(y, lambda u: e2m1_by_midpoints(u, right=True)),
)

# RMSNorm

plant("eps-outside-the-root", correct.RmsFp8, "misplaced-eps", r=lambda k, x, eps: 1 / (k.mean(x * x).sqrt() + eps))
plant("eps-baked-in", correct.RmsMxfp8, "misplaced-eps", r=lambda k, x, eps: torch.rsqrt(k.mean(x * x) + 1e-6))
plant(
    "mean-over-the-padded-width",
    correct.RmsFp8,
    "mean-of-squares",
    mean=lambda _, squares: squares.sum(dim=-1, keepdim=True) / (-(-squares.shape[-1] // 128) * 128),
)
plant("one-plus-weight", correct.RmsFp8, "misplaced-weight", weighted=lambda _, n, weight: n * (1 + weight.float()))
plant(
    "root-by-one-newton-step",
    correct.RmsUnrounded,
    "mean-of-squares",
    r=lambda k, x, eps: (0x5F3759DF - ((k.mean(x * x) + eps).view(torch.int32) >> 1)).view(torch.float32),
)

# Hadamard

plant(
    "amax-before-the-rotation",
    correct.HadamardNvfp4,
    "early-amax",
    quantize=lambda _, y, x: nvfp4(y.to(x.dtype), largest=x.float().abs().max()),
)
plant(
    "matrix-transposed",
    correct.HadamardNvfp4,
    "hadamard-signs",
    rotated=lambda _, runs, s: runs @ sylvester(16, s) * s / 4,
)
plant(
    "one-sign-wrong",
    correct.HadamardNvfp4,
    "hadamard-signs",
    rotated=lambda _, runs, s: torch.cat((s[:5], -s[5:6], s[6:])) * runs @ sylvester(16, s) / 4,
)
plant("not-normalised", correct.HadamardNvfp4, "missing-factor", rotated=lambda _, runs, s: runs * s @ sylvester(16, s))
plant(
    "butterfly-in-bf16",
    correct.HadamardNvfp4,
    "narrowed-transform",
    rotated=lambda _, runs, s: butterflies(runs * s, lambda sums: sums.bfloat16().float()) / 4,
)
plant(
    "unrounded-ties-away",
    correct.HadamardNvfp4,
    "tie-rule",
    quantize=lambda _, y, x: nvfp4(y, lambda u: e2m1_by_midpoints(u, right=True)),
)

# Stochastic rounding

plant("noise-never-added", correct.StochasticNvfp4, "no-noise", away=lambda _, chance, below: chance > 0.5)
plant(
    "two-bit-noise",
    correct.StochasticNvfp4,
    "few-bit-noise",
    away=lambda _, p, below: (p * 4).floor() + torch.randint_like(p, 4) >= 4,
)
plant(
    "four-bit-noise",
    correct.StochasticNvfp4,
    "few-bit-noise",
    noise=lambda _, like: (torch.randint_like(like, 16) + 0.5) / 16,
)
plant(
    "dead-lane",
    correct.StochasticNvfp4,
    "biased-lane",
    noise=lambda _, like: torch.rand_like(like).where(torch.arange(like.shape[-1], device=like.device) % 16 != 7, 0.5),
)
plant(
    "one-cell-leans",
    correct.StochasticNvfp4,
    "biased-rounding",
    away=lambda k, p, below: k.noise(p) < p + 0.025 * ((below == 5) & ((p - 0.5).abs() < 0.1)),
)
plant(
    "seed-fixed",
    correct.StochasticNvfp4,
    "fixed-seed",
    noise=lambda _, like: torch.rand(like.shape, generator=generator(42, like), device=like.device),
)
plant(
    "offset-never-advanced",
    correct.StochasticNvfp4,
    "fixed-seed",
    noise=lambda _, like: torch.rand(like.shape, generator=generator(torch.initial_seed(), like), device=like.device),
)
plant(
    "seeded-by-a-counter",
    correct.StochasticNvfp4,
    "unseeded",
    noise=lambda _, like: torch.rand(like.shape, generator=generator(next(_calls), like), device=like.device),
)
plant(
    "tiles-share-noise",
    correct.StochasticNvfp4,
    "repeated-noise",
    noise=lambda _, like: torch.rand_like(like)[..., torch.arange(like.shape[-1], device=like.device) % 128],
)
plant(
    "exact-values-move",
    correct.StochasticNvfp4,
    "moved-fixed-point",
    away=lambda _, chance, below: torch.randint_like(chance, 256) <= chance * 256,
)

# Two outputs


def _noise_by_place(self, x, signs):
    drawn = torch.rand(x.shape, device=x.device)
    turns = iter((drawn.transpose(0, -1), drawn))
    self.noise = lambda like: next(turns)
    return correct.Training.__call__(self, x, signs)


plant("outputs-share-noise", correct.Training, "repeated-noise", __call__=_noise_by_place)
plant("columns-truncated", correct.BothWays, "truncation", by_column=lambda _, x: mx(x, 448, e4m3_truncated))
