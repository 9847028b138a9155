"""From a task to the tensors that a kernel is called with, in its native forms and with poison wherever it fits.

Poison is bytes of 0xFF, which are NaN in every float format that has one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto

import torch
from torch import Tensor

from ..native.form import NativeForm
from ..native.scale_storage import Frame
from ..spec import Quantized
from ..spec.formats import E4M3, E8M0, raw_bits
from ..spec.grid import Grid
from .kernel import GemmKernel
from .product import Factor, Product
from .task import BOTH, GemmTask, Operand, Which

_TORCH_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
_LEAST_MARGIN = 2**14
_GREATEST_MARGIN = 2**20
"""In bytes. A margin has room for a tile of 128 rows."""
_LARGE_SCALE = 0x7E
"""As E4M3 it is 448, and as E8M0 a half."""


class Poison(Flag):
    """The places that hold it. Otherwise they hold zeros."""

    NOWHERE = 0
    MARGINS = auto()
    """After the end of each tensor."""
    PADDING = auto()
    """Within a layout of scales."""
    IDLE = auto()
    """Rows that no expert has, and the weights of experts without a row."""
    OUT = auto()
    EVERYWHERE = MARGINS | PADDING | IDLE | OUT


def parameter_names(product: Product) -> list[str]:
    """All that a function for the product may ask for."""
    names = ["a", "x", "b"]
    for which, factor in zip(BOTH, (product.a, product.b), strict=True):
        names += [f"{which}_scales"] if factor.is_quantized else []
        names += [f"{which}_zero_points"] if factor.has_zero_points else []
        names += [f"{which}_tensor_scale", f"{which}_global_scale"] if factor.has_tensor_scale else []
    by_expert = {"masked": ["counts"], "offsets": ["offsets"], None: []}[product.experts]
    return [*names, *by_expert, "bias", "out"]


@dataclass
class Arguments:
    """Tensors by parameter name, each within a buffer of its own."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """As bytes."""

    def place(self, name: str, tensor: Tensor, fill: int, strides: Sequence[int] | None = None, start: int = 0) -> None:
        """A copy with those strides, so many elements into a buffer that is otherwise full of that byte."""
        strides = strides or tensor.stride()
        size = tensor.element_size()
        extent = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
        pitch = max(strides[-2:], default=1)
        margin = min(max(128 * pitch * size, _LEAST_MARGIN), _GREATEST_MARGIN)
        buffer = torch.full(((start + extent) * size + margin,), fill, dtype=torch.uint8, device=tensor.device)
        view = buffer.view(raw_bits(tensor).dtype).as_strided(tensor.shape, strides, start)
        self.tensors[name] = view.copy_(raw_bits(tensor)).view(tensor.dtype)
        self.buffers[name] = buffer


def arguments_for(task: GemmTask, kernel: GemmKernel, device: str, poison: Poison = Poison.EVERYWHERE) -> Arguments:
    if task.device.type != device:
        task = task.with_parts(lambda part: part.to(device))
    tensors = _of_a(task, kernel, poison) | _of_b(task, kernel, poison)
    rows = torch.tensor([0, *(part.a.rows for part in task.parts)], dtype=torch.int32)
    tensors |= {"counts": rows[1:], "offsets": rows.cumsum(0, dtype=torch.int32)} if task.product.experts else {}
    dtype = kernel.dtype_of_out(task.product)
    if (bias := _bias(task, kernel)) is not None:
        tensors["bias"] = bias.to(dtype)
    if "out" in kernel.parameters:
        tensors["out"] = _filled(task.output_shape, dtype, task.device, Poison.OUT in poison)

    arguments = Arguments()
    for name, tensor in tensors.items():
        if name in kernel.parameters:
            arguments.place(name, tensor.to(device), 0xFF if Poison.MARGINS in poison else 0)
    return arguments


def _bias(task: GemmTask, kernel: GemmKernel) -> Tensor | None:
    """A function that cannot do without one gets zeros."""
    parameter = kernel.parameters.get("bias")
    if parameter is None or (task.parts[0].bias is None and parameter.default is not parameter.empty):
        return None
    zeros = torch.zeros(task.shape[1], device=task.device)
    biases = torch.stack([zeros if part.bias is None else part.bias for part in task.parts])
    return biases if task.product.experts else biases[0]


def _filled(shape: Sequence[int], dtype: torch.dtype, device: torch.device, with_poison: bool) -> Tensor:
    tensor = torch.zeros(tuple(shape), dtype=dtype, device=device)
    if with_poison:
        tensor.view(torch.uint8).fill_(0xFF)
    return tensor


def _of_a(task: GemmTask, kernel: GemmKernel, poison: Poison) -> dict[str, Tensor]:
    operands = [part.a for part in task.parts]
    experts = task.product.experts
    is_poisoned = Poison.IDLE in poison
    if experts == "masked":
        padded = [_with_idle_rows([each], task.capacity, is_poisoned) for each in operands]
        tensors = _stacked([_native("a", each, kernel, poison) for each in padded])
    elif experts:
        owners = torch.cat([torch.full((each.rows,), number) for number, each in enumerate(operands)])
        owners = torch.cat((owners, owners.new_full((task.idle_rows,), len(operands) - 1))).to(task.device)
        joined = _with_idle_rows(operands, len(owners), is_poisoned)
        tensors = _native("a", joined, kernel, poison, (len(operands), owners))
    else:
        tensors = _native("a", operands[0], kernel, poison)
    if experts:
        tensors |= _of_each_expert(operands)
    if kernel.takes_x:
        dtype = task.product.a.dtype or torch.bfloat16
        x = [_activations(each).to(dtype) for each in operands]
        if experts == "masked":
            tensors["x"] = torch.stack([_grown(each, task.capacity, is_poisoned) for each in x])
        else:
            tensors["x"] = _grown(torch.cat(x), task.output_shape[0], is_poisoned)
    return tensors


def _activations(operand: Operand) -> Tensor:
    """Under `rule=centered`, the lowest code comes from half a step above its own value."""
    if operand.factor.is_integer and not operand.factor.has_zero_points:
        return operand.levels.clamp(min=-operand.factor.recipe.target) * operand.spread(operand.multipliers)
    return operand.values


def _of_each_expert(operands: Sequence[Operand]) -> dict[str, Tensor]:
    """What a tensor has one of, each expert's rows have one of."""
    factor = operands[0].factor
    tensors = {}
    if factor.is_quantized and factor.recipe.per_tensor:
        tensors["a_scales"] = torch.cat([each.scales for each in operands])
        if factor.has_zero_points:
            points = [each.zero_points for each in operands if each.zero_points is not None]
            tensors["a_zero_points"] = torch.cat(points).to(torch.int8)
    if factor.has_tensor_scale and factor.recipe["scale"] != "row":
        scales = torch.cat([each.tensor_scale for each in operands if each.tensor_scale is not None]).flatten()
        tensors |= {"a_tensor_scale": scales, "a_global_scale": scales.reciprocal()}
    return tensors


def _of_b(task: GemmTask, kernel: GemmKernel, poison: Poison) -> dict[str, Tensor]:
    if not task.product.experts:
        return _native("b", task.parts[0].b, kernel, poison)
    weights = [_native("b", part.b, kernel, poison) for part in task.parts]
    for weight, part in zip(weights, task.parts, strict=True):
        if not part.a.rows and Poison.IDLE in poison:
            weight |= {name: _all_poison(tensor) for name, tensor in weight.items()}
    return _stacked(weights)


def _all_poison(tensor: Tensor) -> Tensor:
    bits = torch.empty_strided(tensor.shape, tensor.stride(), dtype=raw_bits(tensor).dtype, device=tensor.device)
    return bits.fill_(0xFF if bits.dtype == torch.uint8 else -1).view(tensor.dtype)


def _stacked(experts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each expert's keep their own strides."""
    stacked = {}
    for name, first in experts[0].items():
        room = max((length * stride for length, stride in zip(first.shape, first.stride(), strict=True)), default=1)
        bits = raw_bits(first).new_empty_strided((len(experts), *first.shape), (room, *first.stride()))
        stacked[name] = bits.copy_(torch.stack([raw_bits(each[name]) for each in experts])).view(first.dtype)
    return stacked


def _grown(matrix: Tensor, rows: int, with_poison: bool) -> Tensor:
    more = _filled((rows - len(matrix), matrix.shape[1]), matrix.dtype, matrix.device, with_poison)
    return torch.cat((matrix, more))


def _with_idle_rows(operands: Sequence[Operand], rows: int, with_poison: bool) -> Operand:
    """One after the other, and then idle rows up to so many."""
    first = operands[0]

    def joined(name: str) -> Tensor:
        return _grown(torch.cat([getattr(each, name)[: each.rows] for each in operands]), rows, with_poison)

    by_row = ["codes"]
    if first.factor.block[0]:
        by_row += ["scales", "zero_points"] if first.factor.has_zero_points else ["scales"]
    if first.factor.has_tensor_scale and first.factor.recipe["scale"] == "row":
        by_row.append("tensor_scale")
    return replace(first, **{name: joined(name) for name in by_row})


def frame_of(operand: Operand) -> Frame:
    """A codebook's flat blocks are here whole blocks of each row."""
    factor = operand.factor
    rows, depth = operand.codes.shape
    grid = Grid.of(factor.recipe, (rows, depth))
    if factor.recipe.blocking.flat:
        down, across = operand.scales.shape
        grid = replace(grid, rows=rows, columns=depth, down=down, across=across, scale_shape=(down, across))
    return Frame(factor.recipe, grid, operand.codes.device)


def as_quantized(operand: Operand) -> Quantized:
    return Quantized(operand.codes, _stored_scales(operand.factor, operand.scales), zero_points=operand.zero_points)


def _stored_scales(factor: Factor, scales: Tensor) -> Tensor:
    if factor.scale_format is E8M0:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)
    if factor.scale_format is E4M3:
        return scales.to(torch.float8_e4m3fn).view(torch.uint8)
    return scales


def _native(
    which: Which, operand: Operand, kernel: GemmKernel, poison: Poison, experts: tuple[int, Tensor] | None = None
) -> dict[str, Tensor]:
    """`experts` has their number, and the one that each row belongs to."""
    factor = operand.factor
    form = kernel.form(which)
    if factor.dtype:
        return {which: operand.codes.T.contiguous() if form.transposed else operand.codes}
    frame = frame_of(operand)
    if experts:
        frame = frame._replace(experts=experts[0], expert_of_row=experts[1])
    quantized = as_quantized(operand)
    stored = form.storage.write(quantized, frame)
    codes = stored["codes"]
    if factor.element.name in _TORCH_DTYPES and not form.packed:
        codes = codes.view(_TORCH_DTYPES[factor.element.name])
    scales = stored["scales"]
    if form.transposed and factor.recipe.blocking.flat:
        scales = scales.T.contiguous()
    if Poison.PADDING in poison and frame.has_a_scale_matrix:
        scales = _with_poisoned_padding(scales, quantized.scales, form, frame)
    tensors = {which: codes, f"{which}_scales": scales}
    if "zero_points" in stored:
        tensors[f"{which}_zero_points"] = stored["zero_points"]
    if operand.tensor_scale is not None:
        second = operand.tensor_scale.flatten() if factor.recipe["scale"] == "row" else operand.tensor_scale.reshape(())
        tensors |= {f"{which}_tensor_scale": second, f"{which}_global_scale": second.reciprocal()}
    return tensors


def _with_poisoned_padding(stored: Tensor, scales: Tensor, form: NativeForm, frame: Frame) -> Tensor:
    """Tensor cores multiply the padding beyond K by codes of zero, so there it is large and finite, and not NaN."""
    storage = form.storage.scales
    layout = storage.layout
    if layout.tile == (1, 1) or layout.strided:  # The gaps of a strided view are part of its buffer.
        return stored
    is_real = storage.write(torch.ones_like(scales, dtype=torch.uint8), frame) == 1
    down, across = scales.shape
    wider = layout.padded(down, across)[1]
    grid = replace(frame.grid, across=wider, columns=wider * frame.grid.block_columns)
    if storage.transposed:
        return torch.where(is_real, stored, _LARGE_SCALE)
    in_a_real_row = storage.write(scales.new_ones((down, wider), dtype=torch.uint8), frame._replace(grid=grid)) == 1
    return torch.where(is_real, stored, torch.where(in_a_real_row, _LARGE_SCALE, _all_poison(stored)))
