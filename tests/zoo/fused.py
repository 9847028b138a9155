"""Correct fused and stochastic quantizers, as a user would write them. They share nothing with samebits."""

import torch
from torch.nn import functional

from .deployed import Deployed, amax, grouped
from .kernels import E2M1, from_e4m3, table, to_e2m1, to_e4m3, two_to


def sylvester(size, like):
    matrix = torch.ones(1, 1, device=like.device)
    while len(matrix) < size:
        matrix = torch.kron(table([[1.0, 1.0], [1.0, -1.0]], like), matrix)
    return matrix


def fp8_groups(y, seen=None):
    blocks = grouped(y, 128)
    scales = amax(blocks if seen is None else grouped(seen, 128)).clamp(min=1e-10) / 448
    return to_e4m3(blocks / scales).flatten(-2), scales[..., 0]


def fp8_rows(y):
    scales = (amax(y.float()) / 448).clamp(min=1 / (448 * 512))
    return to_e4m3(y.float() / scales), scales


def nvfp4(y, cast=to_e2m1, largest=None):
    blocks = grouped(y, 16)
    largest = blocks.abs().max() if largest is None else largest
    unit = (largest / 2688).clamp(min=2.0**-126)
    scales = to_e4m3(amax(blocks) / 6 / unit)
    divisor = from_e4m3(scales) * unit
    codes = cast(torch.where(divisor > 0, blocks / divisor, 0).flatten(-2))
    return {"codes": codes, "scales": scales[..., 0], "amax": largest}


def mx(y, largest, cast):
    blocks = grouped(y, 32)
    bits = (amax(blocks) / largest).view(torch.int32)
    exponents = ((bits + (2**23 - 1)) >> 23).clamp(1, 254)
    return cast((blocks * two_to(127 - exponents)).flatten(-2)), exponents[..., 0].to(torch.uint8)


class SiluFp8(Deployed):
    recipe = "fp8:before=silu-mul"

    def __call__(self, x):
        if not x.numel():
            raise NotImplementedError("takes no empty tensor")
        return self.quantize(self.product(*self.halves(x)), x)

    def halves(self, x):
        return x.chunk(2, dim=-1)

    def product(self, gate, up):
        return self.silu(gate.float()) * up.float()

    def silu(self, gate):
        return gate * torch.sigmoid(gate)

    def quantize(self, y, x):
        return fp8_groups(y)


class SiluRoundedOnce(SiluFp8):
    def product(self, gate, up):
        return (gate.float() / (1 + torch.exp2(-1.442695 * gate.float())) * up.float()).to(up.dtype)


class SiluUnfused(SiluFp8):
    def product(self, gate, up):
        return functional.silu(gate) * up


class SiluByTanh(SiluFp8):
    def silu(self, gate):
        return gate / 2 * (1 + torch.tanh(gate / 2))


class SiluNvfp4(SiluRoundedOnce):
    recipe = "nvfp4:before=silu-mul"

    def quantize(self, y, x):
        return nvfp4(y)


class FakeSilu(SiluFp8):
    def quantize(self, y, x):
        codes, scales = fp8_groups(y)
        return (grouped(from_e4m3(codes), 128) * scales[..., None]).flatten(-2).to(x.dtype)


class RmsFp8(Deployed):
    recipe = "fp8:block=row,before=rmsnorm"

    def __call__(self, x, weight, eps):
        if not x.numel():
            raise NotImplementedError("takes no empty tensor")
        return self.quantize(self.weighted(x.float() * self.r(x.float(), eps), weight), x)

    def r(self, x, eps):
        return torch.rsqrt(self.mean(x * x) + eps)

    def mean(self, squares):
        return squares.mean(dim=-1, keepdim=True)

    def weighted(self, normalised, weight):
        return normalised.to(weight.dtype) * weight

    def quantize(self, y, x):
        return fp8_rows(y)


class RmsUnrounded(RmsFp8):
    def mean(self, squares):
        """One after the other."""
        return torch.from_numpy(squares.cpu().numpy().cumsum(axis=-1)[..., -1:]).to(squares.device) / squares.shape[-1]

    def weighted(self, normalised, weight):
        return normalised * weight.float()


class RmsMxfp8(RmsUnrounded):
    recipe = "mxfp8:rule=rceil,before=rmsnorm"

    def quantize(self, y, x):
        return mx(y, 448, to_e4m3)


class HadamardNvfp4(Deployed):
    recipe = "nvfp4:before=hadamard"

    def __call__(self, x, signs):
        return self.quantize(self.rotated(grouped(x, len(signs)), signs).flatten(-2), x)

    def rotated(self, runs, signs):
        return (runs * signs) @ sylvester(len(signs), runs) / len(signs) ** 0.5

    def quantize(self, y, x):
        return nvfp4(y.to(x.dtype))


def butterflies(runs, stage):
    distance = 1
    while distance < runs.shape[-1]:
        first, second = runs.unflatten(-1, (-1, 2, distance)).unbind(-2)
        runs = stage(torch.stack((first + second, first - second), dim=-2)).flatten(-3)
        distance *= 2
    return runs


class HadamardByStages(HadamardNvfp4):
    def rotated(self, runs, signs):
        return butterflies(runs * signs, lambda sums: sums * 0.5**0.5)

    def quantize(self, y, x):
        return nvfp4(y)


class HadamardMxfp4(Deployed):
    """It has no signs, and its matrix is rounded to the input's dtype."""

    recipe = "mxfp4:rule=rceil,before=hadamard"

    def __call__(self, x):
        matrix = (sylvester(32, x) / 32**0.5).to(x.dtype).float()
        return mx((grouped(x, 32) @ matrix).flatten(-2), 6, to_e2m1)


class StochasticNvfp4(Deployed):
    recipe = "nvfp4:rounding=stochastic"

    def __call__(self, x):
        return nvfp4(x, self.cast)

    def cast(self, u):
        levels = table(E2M1, u)
        size = u.abs().nan_to_num(0).clamp(max=6).contiguous()
        below = (torch.bucketize(size, levels, right=True) - 1).clamp(max=6)
        chance = (size - levels[below]) / levels.diff()[below]
        return (below + self.away(chance, below)).to(torch.uint8) + 8 * u.signbit().to(torch.uint8)

    def away(self, chance, below):
        return self.noise(chance) < chance

    def noise(self, like):
        return torch.rand_like(like)


class EightBitNoise(StochasticNvfp4):
    """Two neighbours share their bits, and the seed is an argument."""

    def __call__(self, x, seed):
        self.generator = torch.Generator(x.device).manual_seed(seed)
        return super().__call__(x)

    def away(self, chance, below):
        pairs = (*chance.shape[:-1], chance.shape[-1] // 2)
        bits = torch.randint(256, pairs, generator=self.generator, device=chance.device)
        return bits.repeat_interleave(2, dim=-1) + (chance * 256).floor() >= 256


class StochasticMxfp8(Deployed):
    """It adds noise below the bits that are kept, and truncates."""

    recipe = "mxfp8:rule=rceil,rounding=stochastic"

    def __call__(self, x):
        return mx(x, 448, self.cast)

    def cast(self, u):
        step = two_to((torch.frexp(u).exponent - 4).clamp(min=-9))
        return to_e4m3((u / step + torch.rand_like(u)).floor() * step)


class Training(StochasticNvfp4):
    """As Transformer Engine: both outputs in one call, and only the column-wise one is rotated."""

    recipe = "nvfp4:block=16x1,before=hadamard,rounding=stochastic"
    options = {"plain": "rowwise", "transposed": True, "dtypes": "bf16"}  # noqa: RUF012

    def __call__(self, x, signs):
        if x.ndim != 2 or x.shape[1] % 16:
            raise NotImplementedError("takes a matrix of whole tiles")
        rotated = HadamardNvfp4().rotated(grouped(x.T, 16), signs).flatten(-2).to(x.dtype)
        by_column = nvfp4(rotated, self.cast)
        return self.by_row(x) | {f"columnwise_{key}": value for key, value in by_column.items()}

    def by_row(self, x):
        return nvfp4(x, self.cast)


class BothWays(Deployed):
    recipe = "mxfp8:rule=rceil"

    def __call__(self, x):
        if x.ndim != 2:
            raise NotImplementedError("takes a matrix")
        codes, scales = mx(x, 448, to_e4m3)
        by_column = self.by_column(x.T)
        return {
            "codes": codes,
            "scales": scales,
            "columnwise_codes": by_column[0].T,
            "columnwise_scales": by_column[1].T,
        }

    def by_column(self, transposed):
        return mx(transposed, 448, to_e4m3)


CORRECT_FUSED = [
    *(SiluFp8, SiluRoundedOnce, SiluUnfused, SiluByTanh, SiluNvfp4, FakeSilu, RmsFp8, RmsUnrounded, RmsMxfp8),
    *(
        HadamardNvfp4,
        HadamardByStages,
        HadamardMxfp4,
        StochasticNvfp4,
        EightBitNoise,
        StochasticMxfp8,
        Training,
        BothWays,
    ),
]
