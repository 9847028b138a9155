"""The operands of seeded cases: given scales that are too large and too small, and experts from empty to full.

As with the families, the bits that a case id stands for must never change.
"""

import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.spec import Recipe, Task
from ..backends.spec.grid import ceil_div, round_up
from ..backends.spec.operands import calibrated, with_scales
from .models import MODEL_FAMILIES, expert_count
from .noise import NOISE_FAMILIES
from .stream import Stream

_EXPERTS = 4
_MANY_EXPERTS = 19
"""Kernels search a long list of offsets in another way than a short one."""

# What calibrated scales are multiplied by. Any two neighbours hold one that is too small and one that is too large.
_FACTORS = (0.3, 3.7, 0.81, 1.13, 0.021, 41.0)
# For families that aim at boundaries, which must stay boundaries.
_EXACT_FACTORS = (1.0, 0.5, 1.0, 2.0, 1.0, 0.25, 1.0)
_AIMED = ("ties", "boundaries", "scale-ties", "near-ties", "saturation")

# Each expert's share of its capacity, or of the rows. The last expert, which holds the tensor's last block, is full.
_SHARES = (0.0, 0.37, 1.0, 0.01, 0.99, 0.5)


def input_shape(recipe: Recipe, shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of `x` for a case's shape. Experts need three axes if they are masked, and otherwise two."""
    if not recipe.experts or (recipe.experts == "masked" and len(shape) == 3):
        return shape
    rows = math.prod(shape[:-1])
    if recipe.experts == "offsets":
        return rows, shape[-1]
    step = 1 if recipe.blocking.whole_column else recipe.blocking.rows
    return _EXPERTS, round_up(ceil_div(rows, _EXPERTS), step), shape[-1]


def with_operands(task: Task, family: str, seed: int) -> Task:
    if not task.recipe.operands or task.unsupported():
        return task
    turn = zlib.crc32(family.encode()) + seed + (torch.bfloat16, torch.float16, torch.float32).index(task.x.dtype)
    if task.recipe.stochastic:
        task = replace(task, seed=int(Stream(f"seed/{family}/{seed}").integers(1, high=2**31)))
    if task.recipe.experts == "masked":
        task = _with_junk(replace(task, counts=_counts(task, turn)))
    elif task.recipe.experts == "offsets":
        task = replace(task, offsets=_offsets(task, family, turn))
    if not task.recipe.given:
        return task
    widths, starts = calibrated(task)
    factors = _EXACT_FACTORS if family in _AIMED else _FACTORS
    if family in NOISE_FAMILIES:
        factors = (1.0,)
    place = torch.arange(len(widths)) + turn % (len(_FACTORS) * len(_EXACT_FACTORS))
    if not task.recipe.two_level and not task.recipe.per_tensor:  # No pattern of rows or columns may repeat.
        place += Stream(f"given/{family}/{seed}").integers(len(widths), high=len(factors))
    drawn = torch.tensor(factors, dtype=torch.float64)[place % len(factors)].to(widths.device)
    return with_scales(task, widths * drawn, starts * drawn)


def _shares(experts: int, turn: int) -> list[float]:
    """One of the first three experts is empty."""
    start = (0, 5, 4)[turn % 3]
    return [*(_SHARES[(start + expert) % len(_SHARES)] for expert in range(experts - 1)), 1.0][:experts]


def _counts(task: Task, turn: int) -> Tensor:
    experts, capacity, _ = task.x.shape
    counts = [math.ceil(share * capacity) for share in _shares(experts, turn)]
    return torch.tensor(counts, dtype=torch.int32, device=task.x.device)


def _offsets(task: Task, family: str, turn: int) -> Tensor:
    grid = task.grid
    experts = _MANY_EXPERTS if grid.rows > 256 else _EXPERTS + 1
    shares = _shares(expert_count(grid.rows) if family in MODEL_FAMILIES else experts, turn)
    ends = [int(sum(shares[:expert]) / sum(shares) * grid.down) * grid.block_rows for expert in range(len(shares))]
    return torch.tensor([*ends, grid.rows], dtype=torch.int32, device=task.x.device)


def _with_junk(task: Task) -> Task:
    """Idle rows hold NaN, and large numbers for a maximum that passes over NaN."""
    assert task.live_rows is not None
    x = task.x
    junk = x.new_tensor([math.nan, 6e4, -math.inf, -3e4, math.nan])
    place = torch.arange(x.shape[1], device=x.device)[:, None] + torch.arange(x.shape[2], device=x.device)
    return replace(task, x=torch.where(task.live_rows.view(*x.shape[:2], 1), x, junk[place % len(junk)]))
