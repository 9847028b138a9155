"""Nested codebooks, taken apart into two plain ones and a mean."""

from itertools import chain

import torch

from ...backends.formats import FLOAT32_TINY
from ...backends.protocol import Quantized, Task
from .rules import AMAX_EPSILONS


def levels(task: Task, quantized: Quantized) -> list[tuple[Task, Quantized]]:
    """The output itself or, if nested, its codes under the exact block amaxes, and then its statistics."""
    stored = quantized.statistics
    if stored is None:
        return [(task, quantized)]
    outer = Task(task.recipe.but(nested="false"), task.x)
    inner = Task(task.recipe.statistics, _scales_before_nesting(task, stored.offset) - stored.offset)
    return [(outer, Quantized(quantized.codes, block_amaxes(task))), (inner, Quantized(stored.codes, stored.scales))]


def block_amaxes(task: Task) -> torch.Tensor:
    return task.blocks.x.abs().amax(dim=1).float()


def _scales_before_nesting(task: Task, offset: torch.Tensor) -> torch.Tensor:
    """These are not stored, so a floor under them shows only in the offset."""
    amaxes = block_amaxes(task)
    floored = (amaxes.clamp(min=epsilon) for epsilon in AMAX_EPSILONS)
    candidates = chain(
        [amaxes], (torch.where(zero, 1, amaxes) for zero in (amaxes == 0, amaxes < FLOAT32_TINY)), floored
    )
    return next((scales for scales in candidates if _is_mean(offset, scales)), amaxes)


def _is_mean(offset: torch.Tensor, scales: torch.Tensor) -> bool:
    """To within what a float32 sum in any order can lose."""
    mean = scales.double().mean()
    return bool(((offset.double() - mean).abs() <= mean * (len(scales) + 16) * 2.0**-24 + 2.0**-126) | ~mean.isfinite())


def offset_is_valid(task: Task, quantized: Quantized) -> bool:
    stored = quantized.statistics
    return stored is None or _is_mean(stored.offset, _scales_before_nesting(task, stored.offset))
