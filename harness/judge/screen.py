"""A fused first pass on the GPU. It clears the blocks that are plainly valid and accuses nobody.

It knows few of the judge's allowances and uses half its slack, so what it clears the judge would pass too. The few
blocks that are left go to the readable code.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ...backends.machine import nvrtc
from ...backends.spec.formats import E2M1, E4M3, Format
from ...backends.spec.grid import ceil_div
from .evidence import Evidence
from .rules import SLACK, intervals, is_power_of_two
from .scales import scale_is_valid

_CODES, _NVFP4 = (Path(__file__).with_name(name) for name in ("screen_codes.cu", "screen_nvfp4.cu"))
_THREADS = 256


def can_screen(evidence: Evidence) -> bool:
    return (
        evidence.codes.shape[1] % 16 == 0 and nvrtc.accelerates(evidence.blocks.x) and nvrtc.accelerates(evidence.codes)
    )


def cleared(evidence: Evidence) -> Tensor:
    recipe, x, (count, size) = evidence.recipe, evidence.blocks.x, evidence.codes.shape
    if recipe.scheme == "nvfp4":
        return _cleared_nvfp4(evidence)
    amax, scales = evidence.blocks.amax.double(), evidence.units().contiguous()
    slacks = (~is_power_of_two(scales) | (recipe.scheme == "codebook")).float() * (SLACK / 2)
    amaxes = x.new_empty((count, size // 16), dtype=torch.float32)
    nvrtc.kernel(_CODES, DTYPE=nvrtc.DTYPE_MACROS[x.dtype]).launch(
        ceil_div(amaxes.numel(), _THREADS),
        _THREADS,
        *(x, evidence.codes, *intervals(recipe.element, x.device), scales, slacks, amaxes, amaxes.numel(), size // 16),
    )
    lowest, b = torch.aminmax(amaxes, dim=1, keepdim=True)
    valid = scale_is_valid(recipe, amax if recipe.per_tensor else b.double(), amax, evidence.scales)
    return ((lowest >= 0) & scales.isfinite() & valid)[:, 0]


def _cleared_nvfp4(evidence: Evidence) -> Tensor:
    recipe, x, amax, (count, size) = evidence.recipe, evidence.blocks.x, evidence.blocks.amax, evidence.codes.shape
    rule = recipe["rule"].upper() if recipe.four_over_six else "STATIC"
    clear = x.new_empty(count, dtype=torch.bool)
    nvrtc.kernel(_NVFP4, DTYPE=nvrtc.DTYPE_MACROS[x.dtype], RULE=rule, RUNS=size // 16).launch(
        ceil_div(count * size // 16, _THREADS),
        _THREADS,
        *(x, evidence.codes, evidence.scales.contiguous(), amax, amax.stride(0)),
        *(*_tables(E2M1, x.device), *_tables(E4M3, x.device)),
        *(clear, count, recipe.target, recipe.numerator, SLACK / 2),
    )
    return clear


@cache
def _tables(format: Format, device: torch.device) -> tuple[Tensor, ...]:
    """By byte: the ends of its interval, and its value."""
    return *intervals(format, device), format.decode(torch.arange(256, device=device), torch.float64)
