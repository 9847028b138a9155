"""Checks on what a backend returns: its names, and each tensor's type. `Storage` checks their layouts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..spec import Quantized, Recipe, Task
from ..spec.fields import VALUES, Field
from ..spec.formats import E8M0, INPUT_DTYPES, Format
from ..spec.grid import ceil_div
from ..spec.task import EXPERT_ROWS
from .scale_storage import Frame
from .shapes import FormError, reshapes, shaped, wrong_shape
from .storage import Storage, half_range

_FLOATS = tuple(INPUT_DTYPES.values())
_BYTE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


def by_name(returned: Any, names: Sequence[str], recipe: Recipe) -> Mapping[str, Any]:
    """A tuple's items or a lone tensor under `names`, or under those that they can only have."""
    if isinstance(returned, Mapping):
        return returned
    items = [returned] if isinstance(returned, Tensor) else returned
    if not isinstance(items, list | tuple):
        raise _wrong_keys(recipe, type(returned).__name__)
    if names:
        if len(names) != len(items):
            raise FormError(f"returns={'+'.join(names)} names {len(names)} items, and it returned {len(items)}")
        return dict(zip(names, items, strict=True))
    if len(items) == 1 and isinstance(items[0], Tensor) and items[0].dtype in _FLOATS:
        return {"values": items[0]}
    usual = ("codes", "scales", "zero_points") if recipe.has_zero_points else ("codes", "scales")
    if any(item is not None for item in items[len(usual) :]):
        raise FormError(f"it returned {len(items)} items; say what they are, as in returns={'+'.join(usual)}+...")
    return dict(zip(usual, items, strict=False))


def returned_tensors(returned: Mapping[str, Any], task: Task) -> dict[str, Tensor]:
    """The recipe's fields that are present, as tensors on the input's device."""
    device = task.x.device
    tensors = {}
    is_fake = "values" in returned and "codes" not in returned
    for wanted in _asked_of_a_fake(task.recipe) if is_fake else _asked_for(task.recipe):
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
    asked = [each for each in reversed(recipe.fields) if not each.derived]
    return [replace(each, optional=True) if each.name in recipe.operands else each for each in asked]


def _asked_of_a_fake(recipe: Recipe) -> list[Field]:
    return [VALUES, *(each for each in recipe.fields if each.optional)]


def _wrong_keys(recipe: Recipe, got: str) -> FormError:
    expected = ", ".join(each.name for each in _asked_for(recipe) if not each.optional)
    if optional := [each.name for each in _asked_for(recipe) if each.optional and not each.quiet]:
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


def to_be_inferred(stored: Tensor, task: Task) -> Quantized:
    """A fake quantizer's values, with blanks where the harness puts the codes and scales that explain them."""
    recipe = task.recipe
    if recipe.nested:
        raise FormError("a nested codebook cannot be judged from its values alone; return its codes and scales")
    if stored.dtype not in _FLOATS:
        raise FormError(f"values must be float32, bf16 or fp16, not {stored.dtype}")
    if not reshapes(stored, task.grid.rows, task.grid.columns, task.recipe.blocking.flat):
        raise wrong_shape("values", task.grid.shape, stored)
    codes = stored.new_zeros(task.grid.shape, dtype=recipe.element.code_dtype)
    scales = stored.new_zeros(task.scale_shape, dtype=torch.uint8 if recipe.scale_format else torch.float32)
    return Quantized(codes, scales, values=shaped(stored, task.grid.shape).contiguous())


def without_layout(wanted: Field, stored: Tensor, task: Task) -> Tensor:
    """A field that is a scalar or a plain run of values, in its canonical shape."""
    if wanted.per == "tensor":
        return _tensor_level(wanted.name, stored, task)
    length = task.grid.count
    if wanted.per == "group":
        length = ceil_div(length, task.recipe.statistics.blocking.size)
    if stored.dtype != wanted.dtype:
        raise FormError(f"{wanted.name} must be {wanted.dtype}, not {stored.dtype}")
    if stored.numel() != length:
        raise wrong_shape(wanted.name, (length,), stored)
    return stored.flatten()


def _tensor_level(name: str, stored: Tensor, task: Task) -> Tensor:
    if task.recipe.get("scale") == "row":
        sizes = [task.grid.rows]
        expected = f"hold a float32 for each of the {task.grid.rows} rows"
    else:
        sizes = [1, task.experts] if task.tensor_scale is None else [1, task.experts, task.tensor_scale.numel()]
        expected = "be a float32 scalar" + (", or hold one for each expert" if task.recipe.experts else "")
    if stored.numel() not in sizes or stored.dtype not in _FLOATS:
        raise FormError(f"{name} must {expected}, not {stored.dtype} of shape {tuple(stored.shape)}")
    return shaped(stored, () if stored.numel() == 1 else (stored.numel(),)).float()


def in_stored_dtypes(native: dict[str, Tensor], task: Task, storage: Storage) -> dict[str, Tensor]:
    """In dtypes that `storage` reads. Plain codes may also be given as the numbers that they stand for."""
    element, codes = task.recipe.element, native["codes"]
    are_bytes = codes.element_size() == 1 and codes.dtype != torch.bool
    if not (are_bytes or (storage.packing and codes.dtype in (torch.int32, torch.uint32))):
        if storage.packing or storage.unsigned or not codes.is_floating_point():
            wanted = "bytes or int32" if storage.packing else f"{element.code_dtype}, one code per element"
            raise FormError(f"codes must be {wanted.removeprefix('torch.')}, not {codes.dtype}")
        native = native | {"codes": _from_values("codes", codes, element, task).view(element.code_dtype)}
    if "scales" in native:
        _check_scale_dtype(native["scales"], task.recipe)
    return native


def check_no_zero_points(points: Any, task: Task, storage: Storage) -> None:
    """A symmetric quantizer may return zeros: as int8, or stored as its codes are."""
    if task.recipe.has_zero_points or not isinstance(points, Tensor):
        return
    if points.dtype == torch.int32 and storage.packing and storage.packing.word == 4:
        read = storage.read_zero_points(points, task.scale_shape, Frame.of(task))
        points = points if read is None else read
    elif storage.unsigned and (points.dtype != torch.int8 or points.any()):
        points = points != half_range(task.recipe)
    if points.float().any():
        raise FormError(f"its zero_points do not stand for zero, and {task.recipe} has none")


def _check_scale_dtype(stored: Tensor, recipe: Recipe) -> None:
    format = recipe.scale_format or (E8M0 if recipe.pow2 else None)
    if stored.dtype in _FLOATS or (format and stored.dtype in (torch.uint8, torch.int32, _BYTE_DTYPES[format.name])):
        return
    if recipe.scale_format:
        name = recipe.scale_format.name.upper()
        raise FormError(f"scales must be uint8, the raw {name} bits, or floats of those values, not {stored.dtype}")
    raise FormError(f"scales must be float32 multipliers, or bf16 or fp16 ones, not {stored.dtype}")


def scale_bytes(output: Quantized, task: Task) -> Quantized:
    """With bytes for E4M3 or E8M0 scales that were given as numbers. Those of idle rows may be anything."""
    format, scales = task.recipe.scale_format, output.scales
    if not format or not scales.is_floating_point():
        return output
    if task.live_rows is not None:
        scales = scales.where(task.live_rows[:: task.grid.block_rows, None], 1)
    padding = {name: each for name, each in output.padding.items() if name != "scales"}
    return replace(output, scales=_from_values("scales", scales, format, task), padding=padding)


def _from_values(name: str, stored: Tensor, format: Format, task: Task) -> Tensor:
    """The bytes of codes or scales that are given as the numbers that they stand for."""
    values = stored.double()
    table = format.decode(torch.arange(256, device=stored.device), torch.float64)
    codes = _lookup(values.view(torch.int64), table.view(torch.int64))
    if 0.0 not in format.values:  # A block of zeros may have a scale of zero, where E8M0 has only its least.
        values = values.where(values != 0, table[0])
    unheld = table.take(codes) != values
    if not unheld.any():
        return codes.to(torch.uint8)
    codes[unheld] = _lookup(values[unheld], table.nan_to_num(math.inf, math.inf, -math.inf))
    unheld = table.take(codes) != values
    if format.nan_codes:
        codes = codes.where(values.isfinite() | ~unheld, format.nan_codes[0])
        unheld &= values.isfinite()
    if unheld.any() and task.amax.isfinite():
        first = float(values[unheld][0])
        raise FormError(f"{name} that are floats must be values of {format.name.upper()}, and {first:.9g} is none")
    return codes.to(torch.uint8)


def _lookup(wanted: Tensor, table: Tensor) -> Tensor:
    """For each, its place in the table if it is there, and otherwise any place."""
    ordered, places = table.sort(stable=True)
    return places.take(torch.searchsorted(ordered, wanted.contiguous()).clamp(max=len(table) - 1))
