"""What some recipes take beside `x`: given scales, how rows belong to experts, a transform's operands and a seed."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import UsageError
from .formats import FLOAT32_MAX, INPUT_DTYPES
from .task import OPERANDS, Task

USUAL_EPS = float(torch.tensor(1e-6))
_LEAST_SCALE = 2.0**-90
_GREATEST_SCALE = 2.0**112
"""Scales that we make up stay within these, so that no order of operations leaves float32's normal range."""
_UNCOMMON_SEED = 0x5A3E_B175
"""If a user's tensor had been drawn with the same seed, a kernel's noise would follow its values."""


def with_usual_operands(task: Task) -> Task:
    """Experts that are all full, a weight and signs of 1, and the scales that the recipe's rule would give."""
    if not task.recipe.operands or task.unsupported():
        return task
    x = task.x
    if "weight" in task.recipe.operands:
        task = replace(task, weight=x.new_ones(x.shape[-1]), eps=USUAL_EPS)
    if "signs" in task.recipe.operands:
        task = replace(task, signs=x.new_ones(task.run_length, dtype=torch.float32))
    if task.recipe.stochastic:
        task = replace(task, seed=_UNCOMMON_SEED)
    if task.recipe.experts == "masked":
        task = replace(task, counts=x.new_full((len(x),), x.shape[1], dtype=torch.int32))
    elif task.recipe.experts == "offsets":
        middle = task.grid.down // 2 * task.grid.block_rows
        task = replace(task, offsets=x.new_tensor([0, middle, middle, len(x)], dtype=torch.int32))
    return with_scales(task, *calibrated(task)) if task.recipe.given else task


def calibrated(task: Task) -> tuple[Tensor, Tensor]:
    """For each given scale, flat and in float64: the width of the finite values under it, and where that starts."""
    recipe = task.recipe
    finite = task.values.nan_to_num(0, 0, 0)
    if recipe.two_level or recipe.blocking.one_scale:
        low, high = (each.expand(task.experts) for each in Task(recipe.without_transform, finite).extremes)
    else:
        low, high = torch.aminmax(task.grid.split(finite), dim=1)
    low = low.double().clamp(max=0)
    high = high.double().clamp(min=0)
    return high - low if recipe.has_zero_points else torch.maximum(high, -low), low


def with_scales(task: Task, widths: Tensor, starts: Tensor) -> Task:
    """With the given scales that map these widths onto the format's."""
    recipe = task.recipe
    scales = widths / torch.full_like(widths, recipe.numerator)
    scales = torch.where(scales > 0, scales, 1).clamp(_LEAST_SCALE, _GREATEST_SCALE).float()
    # After two reciprocals a scale is that of its own reciprocal, so kernels that take either can agree bit for bit.
    scales = scales.reciprocal().reciprocal()
    if recipe.two_level:
        decode = scales.reshape(-1 if recipe.experts else ())
        return replace(task, tensor_scale=decode, global_scale=decode.reciprocal())
    if recipe.pow2:
        scales = ((scales.view(torch.int32) + (2**23 - 1)) & 0x7F800000).view(torch.float32)
    task = replace(task, scales=scales.reshape(_given_shape(task)))
    if not recipe.has_zero_points:
        return task
    lowest = recipe.element.levels[0]
    zero_points = (lowest - starts / scales).round().clamp(lowest, recipe.element.largest)
    return replace(task, zero_points=zero_points.to(torch.int8).reshape(_given_shape(task)))


def second_level(task: Task) -> dict[str, Tensor]:
    """NVFP4's tensor scale in both forms, as a caller would bring it to a kernel that does not find its own."""
    if task.tensor_scale is not None and task.global_scale is not None:
        return {"tensor_scale": task.tensor_scale, "global_scale": task.global_scale}
    numerator = torch.full((), task.recipe.numerator, device=task.x.device)
    # Not `task.amaxes`, whose cached value a captured graph would not renew.
    amax = replace(task).amaxes if task.recipe.has_amax else numerator
    amax = torch.where(amax == 0, numerator, amax)
    return {
        "tensor_scale": (amax / numerator).clamp(min=2.0**-149),
        "global_scale": (numerator / amax).clamp(max=FLOAT32_MAX),
    }


def _given_shape(task: Task) -> tuple[int, ...]:
    rows, across = task.scale_shape
    return (task.experts, rows // max(task.experts, 1), across) if task.counts is not None else (rows, across)


def with_stored_operands(task: Task, tensors: Mapping[str, Tensor]) -> Task:
    """With the operands that a file holds. One that is missing or cannot be right is a UsageError."""
    recipe = task.recipe
    if task.unsupported():
        return task
    found = {name: tensors[key] for name in recipe.operands for key in (name, OPERANDS[name]) if key in tensors}
    found.setdefault("seed", torch.tensor(_UNCOMMON_SEED))  # Nothing that is judged in a file depends on it.
    for name in recipe.operands:
        either = ("tensor_scale", "global_scale") if name in ("tensor_scale", "global_scale") else (name,)
        if not found.keys() & either:
            raise UsageError(f"{recipe} needs a tensor named {' or '.join(either)} beside x")
    if "weight" in found:
        task = replace(task, weight=_weight(task, found["weight"]), eps=_eps(found["eps"]))
    if "signs" in found:
        task = replace(task, signs=_signs(task, found["signs"]))
    if recipe.stochastic:
        task = replace(task, seed=int(_one("seed", _whole("seed", found["seed"]))) % 2**63)
    if recipe.experts == "masked":
        task = replace(task, counts=_counts(task, found["counts"]))
    elif recipe.experts == "offsets":
        task = replace(task, offsets=_offsets(task, found["offsets"]))
    if not recipe.given:
        return task
    if recipe.two_level:
        return _with_tensor_scale(task, found)
    for name in ("scales", "zero_points"):
        if name in found and found[name].numel() != math.prod(task.scale_shape):
            raise UsageError(f"{name} must have shape {_given_shape(task)}, not {tuple(found[name].shape)}")
    task = replace(task, scales=_usable("scales", found["scales"]).reshape(_given_shape(task)))
    if "zero_points" in found:
        return replace(task, zero_points=_whole("zero_points", found["zero_points"]).reshape(_given_shape(task)))
    return task


def _with_tensor_scale(task: Task, found: Mapping[str, Tensor]) -> Task:
    sizes = {1, task.experts, task.grid.rows if task.grid.block_rows == 1 else 1}
    given = {}
    for name in ("tensor_scale", "global_scale"):
        if name in found:
            if found[name].numel() not in sizes:
                shape = tuple(found[name].shape)
                raise UsageError(f"{name} must be a scalar, or hold one value for each row or expert, not {shape}")
            given[name] = _usable(name, found[name]).flatten().squeeze()
    other = next(iter(given.values())).reciprocal()
    return replace(task, tensor_scale=given.get("tensor_scale", other), global_scale=given.get("global_scale", other))


def _usable(name: str, scales: Tensor) -> Tensor:
    if not scales.is_floating_point():
        raise UsageError(f"{name} must hold floats, not {scales.dtype}")
    scales = scales.float()
    unusable = ~((scales > 0) & scales.isfinite() & scales.reciprocal().isfinite())
    if unusable.any():
        raise UsageError(f"{name} holds {float(scales[unusable][0]):g}; a given scale must be positive and invertible")
    return scales


def _whole(name: str, numbers: Tensor) -> Tensor:
    if numbers.is_floating_point() or numbers.dtype == torch.bool:
        raise UsageError(f"{name} must hold integers, not {numbers.dtype}")
    return numbers


def _counts(task: Task, stored: Tensor) -> Tensor:
    counts = _whole("counts", stored).int().flatten()
    experts, capacity, _ = task.x.shape
    if len(counts) != experts or ((counts < 0) | (counts > capacity)).any():
        raise UsageError(f"counts must hold {experts} numbers, one for each expert, from 0 to the capacity {capacity}")
    return counts


def _offsets(task: Task, stored: Tensor) -> Tensor:
    offsets = _whole("offsets", stored).int().flatten()
    rows = task.grid.rows
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] > rows or (offsets.diff() < 0).any():
        raise UsageError(f"offsets must hold one number more than there are experts, rising from 0 to at most {rows}")
    if (offsets[offsets < offsets[-1]] % task.grid.block_rows).any():
        raise UsageError(f"offsets must be multiples of {task.grid.block_rows}, so that no block has two experts")
    return offsets


def _one(name: str, stored: Tensor) -> float:
    if stored.numel() != 1:
        raise UsageError(f"{name} must be one number, not a tensor of shape {tuple(stored.shape)}")
    return stored.item()


def _weight(task: Task, stored: Tensor) -> Tensor:
    if stored.dtype not in INPUT_DTYPES.values() or stored.numel() != task.grid.columns:
        found = f"{stored.dtype} of shape {tuple(stored.shape)}"
        raise UsageError(f"weight must hold {task.grid.columns} floats, one for each column, not {found}")
    return stored.flatten()


def _eps(stored: Tensor) -> float:
    eps = float(_one("eps", stored))
    if not 0 <= eps <= FLOAT32_MAX:
        raise UsageError(f"eps must be finite and not negative, not {eps:g}")
    return eps


def _signs(task: Task, stored: Tensor) -> Tensor:
    signs = stored.flatten().float()
    if len(signs) != task.run_length or (signs.abs() != 1).any():
        raise UsageError(f"signs must hold {task.run_length} numbers, one for each place in a block, each 1 or -1")
    return signs
