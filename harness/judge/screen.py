"""A fused first pass on the GPU. It clears the blocks that are plainly valid and accuses nobody.

It knows few of the judge's allowances and uses half its slack, so what it clears the judge would pass too. The few
blocks that are left go to the readable code. Its sources include nothing from the kernels that it may have to clear.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ...backends.machine import nvrtc
from ...backends.spec.formats import E2M1, E4M3, Format
from ...backends.spec.grid import ceil_div
from . import allowances
from .evidence import Evidence
from .rules import intervals, is_power_of_two
from .schemes import rules_for

_HERE = Path(__file__).parent
_THREADS = 256
_RUN = 16
"""The elements that one thread looks at."""
_SLACK = allowances.ROUNDING.limit / 2


def can_screen(evidence: Evidence) -> bool:
    if evidence.recipe.scheme not in _SCREENS or evidence.codes.shape[1] % _RUN or evidence.values is not None:
        return False
    return not evidence.recipe.stochastic and nvrtc.accelerates(evidence.blocks.x) and nvrtc.accelerates(evidence.codes)


def cleared(evidence: Evidence) -> Tensor:
    clear = _SCREENS[evidence.recipe.scheme](evidence)
    return clear if evidence.blocks.live is None else clear | ~evidence.blocks.live[:, 0]


def _screen_codes(evidence: Evidence) -> Tensor:
    """The kernel looks at the codes and finds the amaxes. The scheme's own rule then looks at the scales."""
    x = evidence.blocks.x
    rules = rules_for(evidence.recipe)
    runs = evidence.codes.shape[1] // _RUN
    units = evidence.units.contiguous()
    slacks = (~(is_power_of_two(units) & rules.has_tie_rule)).float() * _SLACK
    zero_points = None if evidence.zero_points is None else evidence.zero_points.contiguous()
    amaxes = x.new_empty((len(evidence), runs), dtype=torch.float32)
    nvrtc.kernel(_HERE / "screen_codes.cu", INPUT=nvrtc.DTYPE_MACROS[x.dtype]).launch(
        ceil_div(amaxes.numel(), _THREADS),
        _THREADS,
        *(x, evidence.codes, *intervals(evidence.recipe.element, x.device)),
        *(units, zero_points, slacks, amaxes, amaxes.numel(), runs),
    )
    lowest, highest = torch.aminmax(amaxes, dim=1, keepdim=True)
    block_amax = evidence.tensor_amax if evidence.recipe.has_amax else highest.double()
    return ((lowest >= 0) & units.isfinite() & (rules.scale_faults(evidence, block_amax) == 0))[:, 0]


def _screen_nvfp4(evidence: Evidence) -> Tensor:
    recipe = evidence.recipe
    x = evidence.blocks.x
    # Where all blocks have the same, it is not written out for each.
    held = (evidence.implied_amax, evidence.blocks.tensor_scale, evidence.blocks.amax)
    stride = next(each for each in held if each is not None).stride(0) and 1
    amax = (evidence if stride else evidence[:1]).tensor_amax.contiguous()
    runs = evidence.codes.shape[1] // _RUN
    rule = recipe["rule"].upper() if recipe.four_over_six else "STATIC"
    clear = x.new_empty(len(evidence), dtype=torch.bool)
    nvrtc.kernel(_HERE / "screen_nvfp4.cu", INPUT=nvrtc.DTYPE_MACROS[x.dtype], RULE=rule, RUNS=runs).launch(
        ceil_div(len(evidence) * runs, _THREADS),
        _THREADS,
        *(x, evidence.codes, evidence.scales.contiguous(), amax, stride),
        *(*_tables(E2M1, x.device), *_tables(E4M3, x.device)),
        *(clear, len(evidence), recipe.target, recipe.numerator, _SLACK),
    )
    return clear


@cache
def _tables(format: Format, device: torch.device) -> tuple[Tensor, ...]:
    """By byte: the ends of its interval, and its value."""
    return *intervals(format, device), format.decode(torch.arange(256, device=device), torch.float64)


# A scheme that is not listed is judged by the readable code alone.
_SCREENS = {"nvfp4": _screen_nvfp4} | dict.fromkeys(("mx", "fp8", "integer", "codebook"), _screen_codes)
