"""Correct quantizers as they are deployed: with given scales, by token, in integers, by expert, and fake ones.

They share nothing with samebits, and return what such code usually returns, which is seldom a dict.
"""

import torch
from torch.nn.functional import pad

from .kernels import from_e2m1, from_e4m3, to_e2m1, to_e4m3, two_to


def grouped(x, size):
    """As float32, with a last axis of whole groups."""
    if x.numel() == 0 or x.shape[-1] % size:
        raise NotImplementedError("takes whole groups")
    return x.float().reshape(*x.shape[:-1], -1, size)


def amax(x):
    return x.abs().amax(dim=-1, keepdim=True)


class Deployed:
    recipe = ""
    options = {}  # noqa: RUF012


class GivenNvfp4(Deployed):
    recipe = "nvfp4:scale=given"

    def __call__(self, x, global_scale):
        return self.quantize(grouped(x, 16), self.encoding(global_scale))

    def encoding(self, global_scale):
        return global_scale

    def quantize(self, blocks, g):
        scales = self.block_scales(amax(blocks) / 6 * g)
        s = from_e4m3(scales)
        return self.cast(torch.where(s > 0, blocks * (g / s), 0)).flatten(-2), scales[..., 0]

    def block_scales(self, ideal):
        return to_e4m3(ideal)

    def cast(self, u):
        return to_e2m1(u)


class DecodeScaleNvfp4(GivenNvfp4):
    def __call__(self, x, tensor_scale):
        return self.quantize(grouped(x, 16), 1 / tensor_scale)


class UnscaledNvfp4(GivenNvfp4):
    recipe = "nvfp4:scale=none"

    def __call__(self, x):
        return self.quantize(grouped(x, 16), 1)


class CallerScaledNvfp4(GivenNvfp4):
    """A kernel that needs a scale, checked as part of the dynamic recipe."""

    recipe = "nvfp4"


class StoredNvfp4(GivenNvfp4):
    """It finds its tensor scale in the input's dtype, and stores that."""

    recipe = "nvfp4"
    options = {"returns": "codes+scales+tensor_scale", "dtypes": "bf16+fp32"}  # noqa: RUF012

    def __call__(self, x):
        blocks = grouped(x, 16)
        d = x.abs().max().clamp(min=1e-6) / 2688
        return *self.quantize(blocks, 1 / self.used(d, x)), self.stored(d)

    def used(self, d, x):
        return d.float()

    def stored(self, d):
        return d


class HiddenNvfp4(StoredNvfp4):
    """The same, but its scale is not in the output."""

    options = {"dtypes": "bf16"}  # noqa: RUF012

    def __call__(self, x):
        blocks = grouped(x, 16)
        return self.quantize(blocks, 1 / torch.where(x.any(), x.abs().max() / 2688, 1).float().clamp(min=1e-35))


class TokenNvfp4(GivenNvfp4):
    recipe = "nvfp4:scale=row"

    def __call__(self, x):
        blocks = grouped(x, 16)
        d = self.row_amax(x.float()).clamp(min=1e-12) / 2688
        codes, scales = self.quantize(blocks, 1 / d[..., None])
        return {"codes": codes, "scales": scales, "tensor_scale": d}

    def row_amax(self, x):
        return amax(x)


class MaskedNvfp4(GivenNvfp4):
    recipe = "nvfp4:scale=given,experts=masked"

    def __call__(self, x, counts, global_scale):
        blocks = grouped(x, 16)
        codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
        scales = torch.empty(blocks.shape[:-1], dtype=torch.uint8, device=x.device)
        for expert, count in enumerate(counts.tolist()):
            rows = slice(self.live(count))
            codes[expert, rows], scales[expert, rows] = self.quantize(
                blocks[expert, rows], self.scale_of(global_scale, expert)
            )
        return codes, scales

    def live(self, count):
        return count

    def scale_of(self, global_scale, expert):
        return global_scale[expert]


class OffsetsNvfp4(GivenNvfp4):
    recipe = "nvfp4:scale=given,experts=offsets"

    def __call__(self, x, offsets, global_scale):
        expert = self.expert_of(torch.arange(len(x), device=x.device), offsets)
        return self.quantize(grouped(x, 16), global_scale[expert, None, None])

    def expert_of(self, rows, offsets):
        return (rows[:, None] >= offsets[1:-1]).sum(dim=1)


class TokenFp8(Deployed):
    recipe = "fp8:block=row"

    def __call__(self, x):
        scales = self.scale(x.float())
        return self.cast(x.float() / scales), self.stored(scales)

    def scale(self, x):
        return (self.row_amax(x) / 448).clamp(min=1 / (448 * 512))

    def row_amax(self, x):
        return amax(x)

    def cast(self, u):
        return u.clamp(-448, 448).to(torch.float8_e4m3fn)

    def stored(self, scales):
        return scales


class Bf16ScaleFp8(TokenFp8):
    """Its scales are bf16 whatever the input, and the codes are made under them."""

    def scale(self, x):
        return super().scale(x).bfloat16()


class ChannelFp8(TokenFp8):
    recipe = "fp8:block=column"

    def row_amax(self, x):
        return x.reshape(-1, x.shape[-1]).abs().amax(dim=0)


class AmdFp8(TokenFp8):
    recipe = "fp8:block=row,element=e4m3fnuz,bound=224"

    def scale(self, x):
        return (amax(x) / 224).clamp(min=1 / (224 * 512))

    def cast(self, u):
        return u.clamp(-224, 224).to(torch.float8_e4m3fnuz)


class StaticFp8(TokenFp8):
    recipe = "fp8:block=row,scale=given"

    def __call__(self, x, scales):
        return self.cast(x.float().reshape(len(scales), -1) * self.multiplier(scales))

    def multiplier(self, scales):
        return 1 / scales


class MaskedFp8(TokenFp8):
    """It quantizes idle rows too, which does no harm."""

    recipe = "fp8:experts=masked"

    def __call__(self, x, counts):
        codes, scales = super().__call__(grouped(x, 128))
        return codes.flatten(-2), scales[..., 0]


class ExpertScaleFp8(TokenFp8):
    recipe = "fp8:block=tensor,experts=masked"

    def __call__(self, x, counts):
        live = torch.arange(x.shape[1], device=x.device) < counts[:, None]
        scales = self.scale(self.masked(x.float(), live[..., None]).flatten(1))[..., None]
        return self.cast(x.float() / scales), scales

    def masked(self, x, live):
        return torch.where(live, x, 0)


class TokenInt8(TokenFp8):
    recipe = "int8"

    def scale(self, x):
        return self.row_amax(x).clamp(min=1e-10) / 127

    def cast(self, u):
        return self.rounded(u).clamp(-127, 127).to(torch.int8)

    def rounded(self, u):
        return u.round()


class HalfUpInt8(TokenInt8):
    def rounded(self, u):
        return (u + 0.5).floor()


class StaticInt8(StaticFp8):
    recipe = "int8:scale=given"

    def cast(self, u):
        return u.round().clamp(-128, 127).to(torch.int8)


class AsymmetricInt4(Deployed):
    recipe = "int4:rule=minmax,block=1x32"

    def __call__(self, x):
        blocks = grouped(x, 32)
        low, high = self.range(blocks)
        scales = (high - low).clamp(min=1e-5) / 15
        zero_points = self.zero_point(-8 - low / scales).clamp(-8, 7)
        codes = ((blocks / scales).round() + zero_points).clamp(-8, 7)
        return self.stored(codes.flatten(-2).to(torch.int8), scales[..., 0], zero_points[..., 0].to(torch.int8))

    def range(self, blocks):
        low, high = blocks.aminmax(dim=-1, keepdim=True)
        return low.clamp(max=0), high.clamp(min=0)

    def zero_point(self, ideal):
        return ideal.round()

    def stored(self, codes, scales, zero_points):
        return codes, scales, zero_points


class PackedInt4(AsymmetricInt4):
    """Unsigned, eight to a word: the codes along a row, and the zero points down the rows."""

    options = {"packed": "int32", "unsigned": True}  # noqa: RUF012

    def stored(self, codes, scales, zero_points):
        def words(numbers):
            nibbles = pad(numbers.long() + 8, (0, -numbers.shape[-1] % 8)).unflatten(-1, (-1, 8))
            return (nibbles << torch.arange(0, 32, 4, device=codes.device)).sum(dim=-1).int()

        return words(codes), scales, words(zero_points.reshape(-1, zero_points.shape[-1]).T).T


class FakeInt4(AsymmetricInt4):
    def __call__(self, x):
        codes, scales, zero_points = super().__call__(x)
        steps = codes.reshape(*scales.shape, 32).float() - zero_points[..., None]
        return (steps * scales[..., None]).reshape(x.shape).to(x.dtype)


class FakeFp8(TokenFp8):
    def __call__(self, x):
        codes, scales = super().__call__(x)
        return (codes.float() * scales).to(x.dtype)


class FakeMxfp4(Deployed):
    recipe = "mxfp4"

    def __call__(self, x):
        blocks = grouped(x, 32)
        scales = two_to(self.exponent(amax(blocks)).clamp(min=-127))
        return (self.rounded(blocks / scales) * scales).reshape(x.shape).to(x.dtype)

    def exponent(self, b):
        return torch.frexp(b).exponent - 3

    def rounded(self, u):
        return from_e2m1(to_e2m1(u))


class FakeNvfp4(GivenNvfp4):
    recipe = "nvfp4"

    def __call__(self, x):
        blocks = grouped(x, 16)
        g = 2688 / blocks.abs().max().clamp(min=1e-12)
        codes, scales = self.quantize(blocks, g)
        values = from_e2m1(codes).reshape(blocks.shape) * self.decoded(scales, blocks, g)[..., None] / g
        return values.reshape(x.shape).to(x.dtype)

    def decoded(self, scales, blocks, g):
        return from_e4m3(scales)


CORRECT_DEPLOYED = (
    *(GivenNvfp4, DecodeScaleNvfp4, UnscaledNvfp4, CallerScaledNvfp4, StoredNvfp4, HiddenNvfp4, TokenNvfp4),
    *(MaskedNvfp4, OffsetsNvfp4, TokenFp8, Bf16ScaleFp8, ChannelFp8, AmdFp8, StaticFp8, MaskedFp8, ExpertScaleFp8),
    *(TokenInt8, HalfUpInt8, StaticInt8, AsymmetricInt4, PackedInt4, FakeInt4, FakeFp8, FakeMxfp4, FakeNvfp4),
)
