"""Checks on the dict that a backend returns: its keys, and each tensor's type. `form.py` checks the layouts."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..spec.fields import Field
from ..spec.grid import ceil_div
from ..spec.recipes import Recipe
from ..spec.task import EXPERT_ROWS, Task
from .layouts import shaped

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SCALE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


class FormError(TypeError):
    """An output has the wrong keys, dtype or shape. The message says what was expected."""


def wrong_shape(name: str, expected: Sequence[int], stored: Tensor, hint: str = "") -> FormError:
    text = f"{name} must have shape {tuple(expected)}, not {tuple(stored.shape)}"
    return FormError(f"{text}; {hint}" if hint else text)


def returned_tensors(returned: Any, task: Task) -> dict[str, Tensor]:
    """The recipe's fields that are present, as tensors on the input's device."""
    if not isinstance(returned, Mapping):
        raise _wrong_keys(task.recipe, type(returned).__name__)
    device = task.x.device
    tensors = {}
    for wanted in _asked_for(task.recipe):
        value = returned.get(wanted.name)
        if isinstance(value, Tensor):
            ready = not value.requires_grad and value.device == device
            tensors[wanted.name] = value if ready else value.detach().to(device)
        elif wanted.per == "tensor" and isinstance(value, int | float):
            tensors[wanted.name] = torch.tensor(value, dtype=wanted.dtype, device=device)
        elif value is not None:
            raise FormError(f"{wanted.name} must be a torch.Tensor, not {type(value).__name__}")
        elif not wanted.optional:
            raise _wrong_keys(task.recipe, f"the keys {', '.join(map(str, returned)) or 'none'}")
    return tensors


@cache
def _asked_for(recipe: Recipe) -> list[Field]:
    return [each for each in reversed(recipe.fields) if not each.derived]


def _wrong_keys(recipe: Recipe, got: str) -> FormError:
    expected = ", ".join(each.name for each in _asked_for(recipe) if not each.optional)
    if optional := [each.name for each in _asked_for(recipe) if each.optional]:
        expected += f" and, if exposed, {', '.join(optional)}"
    return FormError(f"expected a dict with {expected}; got {got}")


def join_experts(returned: Mapping[str, Any], task: Task, tokens: tuple[int, ...]) -> dict[str, Tensor]:
    """From lists with one tensor per expert. The codes stay transposed."""
    if task.x.numel() == 0 and not returned["codes"]:
        empty = task.x.new_empty(0, dtype=torch.float32)
        return {"codes": empty.to(torch.uint8), "scales": empty}
    width = task.grid.columns
    shapes = {
        "codes": [(width, count) for count in tokens],
        "scales": [(count // EXPERT_ROWS, width) for count in tokens],
    }
    for key, expected in shapes.items():
        parts = returned.get(key)
        found = [tuple(getattr(part, "shape", ())) for part in parts] if isinstance(parts, list | tuple) else None
        if found != expected:
            raise FormError(f"{key} must be a list of one tensor per expert, with shapes {expected}, not {found}")
    codes = [part.view(torch.uint8) if part.element_size() == 1 else part for part in returned["codes"]]
    return {"codes": torch.cat(codes, dim=1), "scales": torch.cat(list(returned["scales"]))}


def code_bytes(stored: Tensor) -> Tensor:
    if stored.element_size() != 1 or stored.dtype == torch.bool:
        raise FormError(f"codes must be uint8, one code per element, not {stored.dtype}")
    return _as_bytes(stored)


def scale_bits(stored: Tensor, recipe: Recipe) -> Tensor:
    format = recipe.scale_format
    if format is None:
        if stored.dtype != torch.float32:
            raise FormError(f"scales must be float32 multipliers, not {stored.dtype}")
        return stored
    if stored.dtype not in (torch.uint8, _SCALE_DTYPES[format.name]):
        raise FormError(f"scales must be uint8, the raw {format.name.upper()} bits, not {stored.dtype}")
    return _as_bytes(stored)


def without_layout(wanted: Field, stored: Tensor, task: Task) -> Tensor:
    """A field that is a scalar or a plain run of values, in its canonical shape."""
    if wanted.per == "tensor":
        if stored.numel() != 1 or stored.dtype not in _FLOATS:
            found = f"{stored.dtype} of shape {tuple(stored.shape)}"
            raise FormError(f"{wanted.name} must be a float32 scalar, not {found}")
        return shaped(stored, ()).float()
    length = task.grid.count
    if wanted.per == "group":
        length = ceil_div(length, task.recipe.statistics.blocking.size)
    if stored.dtype != wanted.dtype:
        raise FormError(f"{wanted.name} must be {wanted.dtype}, not {stored.dtype}")
    if stored.numel() != length:
        raise wrong_shape(wanted.name, (length,), stored)
    return stored.flatten()


def _as_bytes(stored: Tensor) -> Tensor:
    """A view that changes nothing still costs microseconds, and a fast kernel's whole call takes about fifty."""
    return stored if stored.dtype == torch.uint8 else stored.view(torch.uint8)
