"""Quantizers as a user would write them, in plain torch. They share nothing with samebits.

Each is a class whose methods are the steps, so that a planted fault overrides one step. The `Correct` ones differ as
real kernels do: in operation order, floors and signed zeros.
"""

import torch
from torch.nn.functional import pad

FLOAT32_MAX = torch.finfo(torch.float32).max
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def table(values, like):
    return torch.tensor(values, device=like.device)


def to_e4m3(u):
    return u.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes):
    return codes.view(torch.float8_e4m3fn).float()


def to_e2m1(u):
    a = u.abs()
    above = (a > 0.25, a >= 0.75, a > 1.25, a >= 1.75, a > 2.5, a >= 3.5, a > 5)
    return sum(step.to(torch.uint8) for step in above) + 8 * u.signbit().to(torch.uint8)


def from_e2m1(codes):
    return table(E2M1, codes)[(codes & 7).long()] * (1 - 2.0 * (codes >> 3))


def two_to(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64).float()


class Kernel:
    """Blocks along the last axis. A short last block is padded with zeros."""

    recipe = ""
    options = {}  # noqa: RUF012
    width = 0

    def __call__(self, x):
        if x.numel() == 0:
            raise NotImplementedError("takes no empty tensor")
        matrix = self.read(x)
        rows, columns = matrix.shape
        out = self.quantize(self.padded(matrix).unflatten(1, (-1, self.width)))
        out["codes"] = out["codes"].flatten(1)[:, :columns].reshape(x.shape)
        out["scales"] = out["scales"].reshape(rows, -1)
        return self.finish(out, x)

    def read(self, x):
        return x.reshape(-1, x.shape[-1]).float()

    def padded(self, matrix):
        return pad(matrix, (0, -matrix.shape[1] % self.width))

    def block_amax(self, blocks):
        return blocks.abs().amax(dim=-1, keepdim=True)

    def quantize(self, blocks):
        scales = self.scale(self.block_amax(blocks))
        return {"codes": self.cast(self.scaled(blocks, scales)), "scales": scales}

    def finish(self, out, x):
        return out


class Nvfp4(Kernel):
    recipe, width, bound = "nvfp4", 16, 448

    def quantize(self, blocks):
        self.amax = self.tensor_amax(blocks)
        self.g = self.tensor_scale(self.amax)
        return self.quantize_blocks(blocks) | {"amax": self.amax}

    def quantize_blocks(self, blocks):
        return super().quantize(blocks)

    def tensor_amax(self, blocks):
        return blocks.abs().max()

    def tensor_scale(self, amax):
        return torch.where(amax > 0, (torch.full_like(amax, 6 * self.bound) / amax).clamp(max=FLOAT32_MAX), 1)

    def scale(self, b):
        return to_e4m3(b / 6 * self.g)

    def scaled(self, blocks, scales):
        s = from_e4m3(scales)
        return torch.where(s > 0, blocks / (s / self.g), 0)

    def cast(self, u):
        return to_e2m1(u)


class FourOverSix(Nvfp4):
    recipe, bound = "nvfp4:rule=mse", 256

    def quantize_blocks(self, blocks):
        b, outs = self.block_amax(blocks), []
        for scales in (self.scale(b), self.scale(b * 1.5)):
            codes = self.cast(self.scaled(blocks, scales))
            outs.append((codes, scales, self.error(from_e2m1(codes) * from_e4m3(scales) / self.g - blocks)))
        four = self.prefers_four(outs[1][2], outs[0][2])
        return {"codes": torch.where(four, outs[1][0], outs[0][0]), "scales": torch.where(four, outs[1][1], outs[0][1])}

    def error(self, difference):
        return difference.square().mean(dim=-1, keepdim=True)

    def prefers_four(self, four, six):
        return four < six


class Mxfp8(Kernel):
    recipe, width, largest = "mxfp8:rule=rceil", 32, 448

    def exponent(self, b):
        mantissa, exponent = torch.frexp(b.double() / self.largest)
        return torch.where(b == 0, -127, exponent - (mantissa == 0.5).int())

    def scale(self, b):
        return torch.where(b.isfinite(), (self.exponent(b) + 127).clamp(0, 254), 255).to(torch.uint8)

    def scaled(self, blocks, scales):
        return blocks * two_to(127 - scales.int())

    def cast(self, u):
        return to_e4m3(u)


class Mxfp4(Mxfp8):
    recipe = "mxfp4"

    def exponent(self, b):
        return torch.where(b == 0, -127, torch.frexp(b).exponent - 3)

    def cast(self, u):
        return to_e2m1(u)


class Fp8(Kernel):
    recipe, width = "fp8", 128

    def scale(self, b):
        return b.clamp(min=1e-10) / 448

    def scaled(self, blocks, scales):
        return blocks / scales

    def cast(self, u):
        return to_e4m3(u)


class Fp8Pow2(Fp8):
    recipe = "fp8:pow2=true"

    def scale(self, b):
        return two_to(torch.log2(b.clamp(min=1e-4) / 448).ceil().nan_to_num(0, 127))


class Nf4(Kernel):
    recipe, width = "codebook:map=nf4,block=64", 64

    def __call__(self, x):
        out = super().__call__(x.reshape(1, -1))
        return {"codes": out["codes"].reshape(x.shape), "scales": out["scales"].flatten()}

    def scale(self, b):
        return b

    def scaled(self, blocks, scales):
        return blocks / scales.clamp(min=1e-12)

    def cast(self, u):
        return (u[..., None] - table(NF4, u)).abs().argmin(dim=-1).to(torch.uint8)


class Nvfp4Decode(Nvfp4):
    """The decode scale first, a minimum scale, and no amax in the output."""

    def scale(self, b):
        self.d = self.amax.clamp(min=1e-8) / 2688
        return to_e4m3((b / 6 / self.d).clamp(min=2**-6))

    def scaled(self, blocks, scales):
        return blocks * (1 / self.d / from_e4m3(scales))

    def finish(self, out, x):
        return {"codes": out["codes"], "scales": out["scales"]}


class Nvfp4Double(Nvfp4):
    """Float64 throughout, a scale of 1 for zero blocks, and no negative zero."""

    def scale(self, b):
        return to_e4m3(torch.where(b == 0, 1, b.double() * 448 / self.amax))

    def scaled(self, blocks, scales):
        return (blocks.double() / (from_e4m3(scales).double() * self.amax / 2688)).nan_to_num(0)

    def cast(self, u):
        return torch.where(to_e2m1(u) == 8, 0, to_e2m1(u))


class Nvfp4Packed(Nvfp4):
    """Packed codes and swizzled scales, padded with zeros."""

    options = {"packed": "low", "scales": "128x4"}  # noqa: RUF012

    def blank(self, size, like):
        return like.new_zeros(size)

    def finish(self, out, x):
        rows, across = out["scales"].shape
        r, c = torch.arange(rows, device=x.device)[:, None], torch.arange(across, device=x.device)
        tiles = -(-across // 4)
        scales = self.blank(-(-rows // 128) * tiles * 512, out["scales"])
        scales[512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = out["scales"]
        codes = pad(out["codes"], (0, x.shape[-1] % 2))
        return out | {"codes": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales}


class Mxfp4Log(Mxfp4):
    def exponent(self, b):
        return torch.log2(b.clamp(min=2**-124)).floor().nan_to_num(0, 127) - 2


class Fp8EncodeFirst(Fp8):
    options = {"inverse": "true"}  # noqa: RUF012

    def scale(self, b):
        return 448 / b.clamp(min=1e-12)

    def scaled(self, blocks, scales):
        return blocks * scales


class Fp8OneForZero(Fp8):
    def scale(self, b):
        return torch.where(b / 448 > 0, b / 448, 1)


class Fp8ContiguousOnly(Fp8):
    def read(self, x):
        assert x.is_contiguous(), "input must be contiguous"
        return super().read(x)


CORRECT = (
    *(Nvfp4, FourOverSix, Mxfp8, Mxfp4, Fp8, Fp8Pow2, Nf4),
    *(Nvfp4Decode, Nvfp4Double, Nvfp4Packed, Mxfp4Log, Fp8EncodeFirst, Fp8OneForZero, Fp8ContiguousOnly),
)
