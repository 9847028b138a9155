"""What an output stores for the whole tensor, or for each row or expert: amax, and NVFP4's second level."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...backends.spec import Quantized, Task
from ...backends.spec.formats import FLOAT32_MAX
from ...backends.spec.quantized import TENSOR_LEVEL
from . import allowances
from .narrow import is_rounding_of, rounded, sixteen_bit


def wrong_fields(task: Task, output: Quantized) -> dict[str, Tensor]:
    """By field, which of its values are wrong. A field that is right, or not exposed, is left out."""
    found = {}
    for name in TENSOR_LEVEL:
        stored = getattr(output, name)
        if stored is None or (name == "amax" and not task.recipe.has_amax):
            continue
        true = true_amax(task, stored)
        if name == "amax" and torch.equal(stored, true):
            continue
        is_amax = name == "amax"
        valid = _amax_is_valid(true.double(), stored.double()) if is_amax else _scale_is_valid(task, name, stored)
        if task.live_rows is not None:
            valid = valid | ~task.live_among(valid.numel())
        if not valid.all():
            found[name] = ~valid.flatten()
    return found


def true_amax(task: Task, stored: Tensor) -> Tensor:
    """Experts may have a scale each, or share one."""
    return task.amax if stored.numel() == 1 or not task.recipe.has_amax else task.amaxes


def right_value(task: Task, name: str, stored: Tensor) -> Tensor:
    """In float64, what the recipe's rule gives for the field of which `stored` is a backend's."""
    if task.recipe.has_amax:
        amax = true_amax(task, stored).double()
        decode = amax / torch.full_like(amax, task.recipe.numerator)
        return {"amax": amax, "tensor_scale": decode, "global_scale": decode.reciprocal()}[name]
    given = getattr(task, name) if task.recipe.given else None
    return torch.ones_like(stored, dtype=torch.float64) if given is None else given.double()


def hidden_readings(task: Task, output: Quantized) -> Iterator[Quantized]:
    """For an output that exposes no second level: itself with each other one that a valid kernel may have used."""
    recipe = task.recipe
    if not (recipe.two_level and recipe.has_amax) or any(getattr(output, name) is not None for name in TENSOR_LEVEL):
        return
    if recipe.experts and recipe["scale"] != "row":
        yield replace(output, amax=task.amax)
    amax = task.amaxes.double().squeeze()
    for dtype in sixteen_bit(task.x.dtype):
        scales = [
            ("tensor_scale", amax / recipe.numerator),
            ("global_scale", recipe.numerator / amax),
            ("global_scale", recipe.numerator * rounded(amax.reciprocal(), dtype)),
        ]
        for name, exact in scales:
            narrowed = rounded(exact, dtype)
            usable = torch.where((narrowed > 0) & narrowed.isfinite(), narrowed, exact.clamp(max=FLOAT32_MAX))
            yield replace(output, **{name: usable.float()})


def _amax_is_valid(true: Tensor, stored: Tensor) -> Tensor:
    """Exact, or floored. Anything goes for an all-zero tensor if it is finite, and for non-finite input."""
    stand_in = (true == 0) & (stored > 0) & stored.isfinite()
    flushed = (stored == 0) & (true < allowances.SUBNORMAL_INPUT.limit)
    floored = (true < stored) & (stored <= allowances.AMAX_FLOOR.limit)
    return (stored == true) | ~true.isfinite() | stand_in | flushed | floored


def _scale_is_valid(task: Task, name: str, stored: Tensor) -> Tensor:
    recipe = task.recipe
    least = greatest = right_value(task, name, stored)
    stored = stored.double()
    valid = torch.zeros_like(stored, dtype=torch.bool)
    if recipe.has_amax:
        amax = true_amax(task, stored).double()
        floored = amax.clamp(min=allowances.AMAX_FLOOR.limit)
        if name == "tensor_scale":
            greatest = (floored / recipe.numerator).clamp(min=2.0**-23)
        else:
            least = recipe.numerator / floored
        valid = ~amax.isfinite() | ((amax < allowances.TINY_TENSOR.limit) & (stored >= 0) & stored.isfinite())
    least = least * (1 - allowances.ROUNDING.limit)
    greatest = greatest * (1 + allowances.ROUNDING.limit)
    fits = (least <= stored) & (stored <= greatest)
    for dtype in sixteen_bit(task.x.dtype) if not fits.all() else ():
        fits = fits | is_rounding_of(stored, least, greatest, dtype)
        if name == "global_scale" and recipe.has_amax:  # torch computes `2688 / amax` through a rounded reciprocal.
            reciprocal = rounded(true_amax(task, stored).double().reciprocal(), dtype)
            fits = fits | (stored == rounded(recipe.numerator * reciprocal, dtype))
    return valid | (fits & stored.isfinite())
