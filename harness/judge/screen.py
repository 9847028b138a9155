"""A fused first pass on the GPU. It clears the blocks that are plainly valid and accuses nobody.

It knows none of the judge's allowances and uses half its slack, so what it clears the judge would pass too. The few
blocks that are left go to the readable code.
"""

from pathlib import Path

import torch
from torch import Tensor

from ...backends import nvrtc
from ...backends.formats import E4M3
from ...backends.grid import ceil_div
from .evidence import Evidence
from .rules import SLACK, intervals, is_power_of_two
from .scales import fits_e4m3, scale_is_valid, scale_values
from .selection import nearest

_SOURCE = Path(__file__).with_name("screen_codes.cu")


def can_screen(evidence: Evidence) -> bool:
    return (
        evidence.codes.shape[1] % 16 == 0 and nvrtc.accelerates(evidence.blocks.x) and nvrtc.accelerates(evidence.codes)
    )


def cleared(evidence: Evidence) -> Tensor:
    recipe, x, (count, size) = evidence.recipe, evidence.blocks.x, evidence.codes.shape
    amax, scales, units = evidence.blocks.amax.double(), scale_values(recipe, evidence.scales), evidence.units()
    exact = is_power_of_two(scales) & is_power_of_two(units) & (recipe.scheme != "codebook")
    rivals = errors = is_six = None
    if recipe.four_over_six:
        b, tensor_scale = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True).double(), amax / recipe.numerator
        is_six = fits_e4m3(recipe, b, amax, evidence.scales, 1.0)
        rivals = nearest(E4M3, b / 6 / tensor_scale * torch.where(is_six, 1.5, 1.0)) * tensor_scale
        errors = units.new_empty((count, size // 16, 2))
    amaxes = x.new_empty((count, size // 16), dtype=torch.float32)
    values = recipe.element.decode(torch.arange(256, device=x.device), torch.float64)
    rule = recipe["rule"].upper() if recipe.four_over_six else "STATIC"
    nvrtc.kernel(_SOURCE, DTYPE=nvrtc.DTYPE_MACROS[x.dtype], RULE=rule).launch(
        ceil_div(amaxes.numel(), 256),
        256,
        *(x, evidence.codes, *intervals(recipe.element, x.device), values),
        *(units.contiguous(), (~exact).float() * (SLACK / 2), rivals, amaxes, errors, amaxes.numel(), size // 16),
    )
    lowest, b = torch.aminmax(amaxes, dim=1, keepdim=True) if size > 16 else (amaxes, amaxes)
    clear = (lowest >= 0) & scales.isfinite()
    clear &= scale_is_valid(recipe, amax if recipe.per_tensor else b.double(), amax, evidence.scales)
    if errors is not None:
        totals = errors.amax(dim=1) if recipe["rule"] == "absmax" else errors.sum(dim=1)
        clear &= totals[:, :1] <= totals[:, 1:] * (1 + 2.0**-30)
    return clear[:, 0]
