"""Nested codebooks, taken apart into two plain ones and a mean."""

from itertools import chain

import torch

from ...backends.protocol import Quantized, Task
from ...backends.spec.formats import FLOAT32_TINY
from .rules import AMAX_EPSILONS


def levels(task: Task, quantized: Quantized, scales: torch.Tensor | None = None) -> list[tuple[Task, Quantized]]:
    """The output itself or, if nested, its codes under the scales before nesting, and then its statistics.

    Those scales are not stored. Unless `scales` guesses them, they are the exact block amaxes.
    """
    stored = quantized.statistics
    if stored is None:
        return [(task, quantized)]
    outer = Task(task.recipe.but(nested="false"), task.x)
    scales = block_amaxes(task) if scales is None else scales
    inner = Task(task.recipe.statistics, _scales_before_nesting(scales, stored.offset) - stored.offset)
    return [(outer, Quantized(quantized.codes, scales)), (inner, Quantized(stored.codes, stored.scales))]


def block_amaxes(task: Task) -> torch.Tensor:
    return task.blocks.x.abs().amax(dim=1).float()


def _scales_before_nesting(amaxes: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    """These are not stored, so a floor under them shows only in the offset."""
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
    return stored is None or _is_mean(stored.offset, _scales_before_nesting(block_amaxes(task), stored.offset))
