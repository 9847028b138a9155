"""Four small kernels in plain torch. docs/fused.md tests each, and one mistake in each."""

import torch

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def blocks_of(x, size):
    if not x.numel() or x.shape[-1] % size:
        raise NotImplementedError("takes whole blocks")
    return x.float().unflatten(-1, (-1, size))


def to_fp8(blocks):
    scales = blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0]


def silu_mul(x):
    gate, up = x.chunk(2, dim=-1)
    return to_fp8(blocks_of(torch.nn.functional.silu(gate) * up, 128))


def swapped(x):
    return silu_mul(x.roll(x.shape[-1] // 2, dims=-1))


def rmsnorm(x, weight, eps):
    r = torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps)
    return to_fp8(blocks_of(x * r * weight, 128))


def eps_outside(x, weight, eps):
    r = 1 / (x.float().square().mean(dim=-1, keepdim=True).sqrt() + eps)
    return to_fp8(blocks_of(x * r * weight, 128))


def hadamard(x, signs):
    matrix = x.new_ones((1, 1), dtype=torch.float32)
    while len(matrix) < 128:
        matrix = torch.cat((torch.cat((matrix, matrix), dim=1), torch.cat((matrix, -matrix), dim=1)))
    return to_fp8((blocks_of(x, 128) * signs) @ matrix / 128**0.5)


def unsigned(x, signs):
    return hadamard(x, signs.abs())


def stochastic(x, draw=torch.rand_like):
    """MXFP4, with exponents rounded up."""
    blocks = blocks_of(x, 32)
    exponents = ((blocks.abs().amax(dim=-1, keepdim=True) / 6).view(torch.int32) + (2**23 - 1) >> 23).clamp(1, 254)
    size = (blocks.abs() / (exponents << 23).view(torch.float32)).nan_to_num(0).clamp(max=6).contiguous()
    levels = size.new_tensor(E2M1)
    below = torch.bucketize(size, levels[1:-1], right=True)
    away = draw(size) < (size - levels[below]) / levels.diff()[below]
    return (below + away + 8 * blocks.signbit()).byte().flatten(-2), exponents[..., 0].byte()


def two_bits(x):
    return stochastic(x, draw=lambda like: torch.randint_like(like, 4) / 4)
