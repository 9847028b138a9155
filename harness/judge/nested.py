"""Nested codebooks, taken apart into two plain ones and a mean."""

import torch

from ...backends.protocol import Quantized, Task


def levels(task: Task, quantized: Quantized) -> list[tuple[Task, Quantized]]:
    """The output itself or, if nested, its codes under the exact block amaxes, and then its statistics."""
    stored = quantized.statistics
    if stored is None:
        return [(task, quantized)]
    outer = Task(task.recipe.but(nested="false"), task.x)
    amaxes = block_amaxes(task)
    inner = Task(task.recipe.statistics, amaxes - stored.offset)
    return [(outer, Quantized(quantized.codes, amaxes)), (inner, Quantized(stored.codes, stored.scales))]


def block_amaxes(task: Task) -> torch.Tensor:
    return task.blocks.x.abs().amax(dim=1).float()


def offset_is_valid(task: Task, quantized: Quantized) -> bool:
    """The mean of the block amaxes, to within what a float32 sum in any order can lose."""
    if quantized.statistics is None or task.x.numel() == 0:
        return True
    amaxes = block_amaxes(task).double()
    error = (quantized.statistics.offset.double() - amaxes.mean()).abs()
    return bool((error <= amaxes.mean() * (len(amaxes) + 16) * 2.0**-24 + 2.0**-126) | ~amaxes.mean().isfinite())
