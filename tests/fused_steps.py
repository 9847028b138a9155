"""The ways in which real kernels compute the three transforms, in plain float32. They share nothing with samebits."""

import numpy as np
import torch
from torch.nn import functional
from zoo.fused import butterflies, sylvester


def off_by(values, ulps):
    """As an approximate instruction may be. Powers of two are left exact."""
    bits = values.contiguous().view(torch.int32)
    inexact = (bits & 0x7FFFFF != 0) & values.isfinite() & (values.abs() > 1e-37) & (values.abs() < 1e38)
    return (bits + (bits % (2 * ulps + 1) - ulps) * inexact).view(torch.float32)


def flushed(values):
    return values.where(values.abs() >= 2.0**-126, values * 0)


def fast_silu(gate):
    power = flushed(off_by(torch.exp2(flushed(gate) * -1.442695), 2))
    return flushed(flushed(gate) * flushed(off_by(1 / (1 + power), 1)))


SILUS = [
    functional.silu,
    fast_silu,
    lambda gate: gate / (1 + torch.exp(-gate)),
    lambda gate: gate * torch.sigmoid(gate),
    lambda gate: gate / 2 * (1 + torch.tanh(gate / 2)),
    lambda gate: functional.silu(gate.double()).float(),
]
SILU_PLACEMENTS = [
    lambda silu, g, u: silu(g.float()) * u.float(),
    lambda silu, g, u: (silu(g.float()) * u.float()).to(u.dtype),
    lambda silu, g, u: silu(g.float()).to(u.dtype) * u,
    lambda _, g, u: fast_silu(g.float()).to(u.dtype).float() * u.float(),
    lambda _, g, u: (fast_silu(g.float()) * u.float()).bfloat16(),
    lambda _, g, u: g * torch.sigmoid(g) * u,
    lambda _, g, u: g / (1 + torch.exp(-g)) * u,
]


def in_turn(terms):
    with np.errstate(all="ignore"):
        return torch.from_numpy(terms.numpy().cumsum(axis=-1)[..., -1])


def by_lanes(terms):
    lanes = functional.pad(terms, (0, -terms.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return in_turn(lanes.mT.contiguous()).sum(dim=-1)


def truncating(terms):
    """As a tensor core adds: each term is cut off at 24 bits below the largest, and so is the sum."""

    def cut(values, largest):
        step = torch.exp2((torch.frexp(largest).exponent - 24).double())
        return (values / step).trunc() * step

    total = cut(terms.double(), terms.abs().amax(dim=-1, keepdim=True)).sum(dim=-1)
    return cut(total, total).float()


SUMS = [lambda terms: terms.sum(dim=-1), in_turn, by_lanes]
ROOTS = [torch.rsqrt, lambda mean: 1 / mean.sqrt(), lambda mean: off_by(mean.rsqrt(), 2)]
RMS_PLACEMENTS = [
    lambda x, r, w, eps: x.float() * r * w.float(),
    lambda x, r, w, eps: x.float() * (r * w.float()),
    lambda x, r, w, eps: (x.float() * r).to(x.dtype) * w,
    lambda x, r, w, eps: (x.float() * r * w.float()).to(x.dtype),
    lambda x, r, w, eps: (x.float() * r).to(x.dtype).float() * w.float(),
    lambda x, r, w, eps: x * r.to(x.dtype) * w,
    lambda x, r, w, eps: functional.rms_norm(x, w.shape, w, eps),
]
RMS_IN_BF16 = [
    lambda x, r, w, eps: x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + eps) * w,
    lambda x, r, w, eps: x / torch.sqrt(x.pow(2).mean(dim=-1, keepdim=True) + eps) * w,
]

ROTATIONS = [
    lambda runs, h, dtype: runs @ h / len(h) ** 0.5,
    lambda runs, h, dtype: runs @ (h / len(h) ** 0.5),
    lambda runs, h, dtype: runs @ (h / len(h) ** 0.5).to(dtype).float(),
    lambda runs, h, dtype: runs.to(dtype) @ (h / len(h) ** 0.5).to(dtype),
    lambda runs, h, dtype: in_turn(runs[:, None] * h) * len(h) ** -0.5,
    lambda runs, h, dtype: truncating(runs[:, None] * h) * len(h) ** -0.5,
    lambda runs, h, dtype: butterflies(runs, lambda sums: sums) * len(h) ** -0.5,
    lambda runs, h, dtype: butterflies(runs, lambda sums: sums / 2**0.5),
]


def intermediate(task, choose):
    """`choose` picks one from each list of ways."""
    x = task.inputs.reshape(task.grid.rows, -1)
    if task.recipe["before"] == "silu-mul":
        y = choose(SILU_PLACEMENTS)(choose(SILUS), *x.chunk(2, dim=-1))
    elif task.recipe["before"] == "rmsnorm":
        r = choose(ROOTS)(choose(SUMS)(x.float().square())[:, None] / x.shape[1] + task.eps)
        y = choose(RMS_PLACEMENTS + RMS_IN_BF16 * (x.dtype == torch.bfloat16))(x, r, task.weight, task.eps)
    else:
        lines = x.movedim(task.recipe.run_axis, 1)
        y = choose(ROTATIONS)(
            lines.reshape(-1, task.run_length).float() * task.signs, sylvester(task.run_length, x), x.dtype
        )
        y = y.to(choose([x.dtype, torch.float32])).reshape(lines.shape).movedim(1, task.recipe.run_axis)
    return y.float().reshape(task.grid.shape).contiguous()
