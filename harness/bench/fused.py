"""What a transform, or stochastic rounding, adds to `samebits check` of a plain torch function."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...backends.spec import Recipe
from ...backends.spec.transforms.hadamard import butterfly
from .timing import Measurement, wall_seconds

_PLAIN = "fp8:block=1x128"
_OPTIONS = ("before=silu-mul", "before=rmsnorm", "before=hadamard", "rounding=stochastic")


def measure_fused() -> Iterator[Measurement]:
    checks = [partial(_check, f"{_PLAIN},{each}") for each in ("before=none", *_OPTIONS)]
    plain, *others = wall_seconds(*checks, repeats=1)
    for option, seconds in zip(_OPTIONS, others, strict=True):
        yield Measurement(f"The check command on the CPU, {option}", f"{seconds / plain:.2f}x the time of {_PLAIN}")


def _check(recipe: str) -> None:
    command = [sys.executable, "-m", "samebits", "check", f"{__name__}:quantize", "--recipe", recipe, "--device", "cpu"]
    subprocess.run(command, check=True, capture_output=True)


def quantize(
    x: Tensor, recipe: Recipe, weight: Tensor | None = None, eps: float = 0.0, signs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    y = x.float()
    if recipe["before"] == "silu-mul":
        gate, up = y.chunk(2, dim=-1)
        y = torch.nn.functional.silu(gate) * up
    if not y.numel() or y.shape[-1] % 128:
        raise NotImplementedError("takes whole blocks")
    if weight is not None:
        y = y * torch.rsqrt(y.square().mean(dim=-1, keepdim=True) + eps) * weight
    blocks = y.reshape(-1, 128)
    if signs is not None:
        blocks = butterfly(blocks * signs) / 128**0.5
    scales = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-10) / 448
    scaled = blocks / scales
    if recipe.stochastic:
        step = torch.exp2((torch.frexp(scaled).exponent - 4).clamp(min=-9))
        scaled = (scaled / step + torch.rand_like(scaled)).floor() * step
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(y.shape), scales.view(*y.shape[:-1], -1)
