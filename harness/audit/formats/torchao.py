"""torchao's tensor subclasses. Each is flattened into plain tensors, and its settings are JSON in the file's header."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from ....backends.errors import UsageError
from ....backends.native.layouts import SCALE_LAYOUTS
from ....backends.spec import Recipe
from ....backends.spec.grid import Grid
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import common_name, module_and_role
from ..files.tensors import Stored, StoredMatrix, metadata_in
from ..flaws import Flaw, Unreadable
from ..weight import Slot, Weight, WeightFormat
from .assembly import filled
from .base import ANY_FLOAT, E4M3_BYTES, E8M0_BYTES, NIBBLES, Reader, integers_for, recipe_for

_CODES, _SCALES, _ZERO_POINTS = "_weight_qdata", "_weight_scale", "_weight_zero_point"
_FLOAT_SCALES = Slot(_SCALES, ANY_FLOAT)
_FP8_CODES, _FP4_CODES = Slot(_CODES, E4M3_BYTES), Slot(_CODES, ("U8",))
_MX = {
    "float8_e4m3fn": WeightFormat(Recipe.parse("mxfp8:rule=rceil"), _FP8_CODES, Slot(_SCALES, E8M0_BYTES)),
    "float4_e2m1fn_x2": WeightFormat(Recipe.parse("mxfp4:rule=rceil"), _FP4_CODES, Slot(_SCALES, E8M0_BYTES), NIBBLES),
}
_NVFP4 = WeightFormat(Recipe.parse("nvfp4:scale=none"), _FP4_CODES, Slot(_SCALES, E4M3_BYTES), NIBBLES)
_KNOWN = "Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, Int4Tensor, MXTensor and NVFP4Tensor"
_SWIZZLE = SCALE_LAYOUTS["128x4"]


@dataclass(frozen=True)
class SwizzledWeight(Weight):
    """Its `scales` have the size that whole tiles give them."""

    @property
    def row_multiple(self) -> int:
        return _SWIZZLE.tile[0]

    def stored_scales(self, rows: range) -> Tensor:
        height, _ = _SWIZZLE.padded(len(rows), 1)
        tiles = self.scales.read(range(rows.start, rows.start + height))
        return _SWIZZLE.restore(tiles, height, self.scales.columns)[: len(rows), : self.grid.across]


class TorchaoReader(Reader):
    """Loaders rebuild what the header describes, whatever the config says."""

    name = "torchao"
    producers = ("torchao_inference", "torchao")
    is_served_fused = False
    role_of_input_factors = "_weight_act_pre_scale"

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        if "quant_type" not in settings.values:
            raise settings.broken("quant_type", "is missing")
        self._entries: dict[str, Config] = {}
        # transformers renames the tensors as it saves them, and not their entries.
        names = {common_name(name): name for name, module in folder.modules.items() if module.is_quantized}
        unclaimed: dict[str, list[Config]] = defaultdict(list)
        for file in folder.files:
            for key, text in metadata_in(file).items():
                module, role = module_and_role(key)
                entry = (
                    Config(file, _parsed(text, f"{file}: its header's {key}"), f"{key}.") if role == "weight" else None
                )
                if entry is not None and (name := names.get(common_name(module))):
                    self._entries[name] = entry
                elif entry and entry.values.get("_type") != "Tensor":
                    unclaimed[_layer_number(module)].append(entry)
        for name in (name for name in names.values() if name not in self._entries):
            self._claim(folder.modules[name], unclaimed[_layer_number(name)])
        self._formats = {name: _format(entry, folder.modules[name]) for name, entry in self._entries.items()}

    def _claim(self, module: StoredModule, entries: list[Config]) -> None:
        """Under a renaming that is not known, a module has an entry of its layer that fits its tensors."""
        for entry in entries:
            self._entries[module.name] = entry
            with suppress(Unreadable):
                weights = self.weights(module, format) if (format := _format(entry, module)) else []
                if weights and weights[0].grid.block_columns <= weights[0].shape[1]:
                    entries.remove(entry)
                    return
        self._entries.pop(module.name, None)

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        return self._formats.get(module.name)

    def without_a_format(self) -> Flaw:
        return Flaw("damaged-state", "its file's metadata does not describe it, so loaders cannot rebuild it")

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        if not self._entries[module.name].section("_data").get("is_swizzled_scales", bool):
            return super().weights(module, format)
        codes, scales = filled(module, (format.codes, format.scales))
        if len(codes.shape) < 2:
            raise Unreadable(Flaw("wrong-shape", f"{_CODES} has the shape {list(codes.shape)}"))
        *experts, rows, row_bytes = codes.shape
        sides = Grid.of(format.recipe, (rows, row_bytes * 8 // format.recipe.element.bits)).scale_shape
        padded = _SWIZZLE.padded(*sides)
        if scales.count != math.prod((*experts, *padded)):
            text = f"{_SCALES} has the shape {list(scales.shape)}, where whole tiles need {list(padded)}"
            raise Unreadable(Flaw("wrong-shape", text))
        unpadded = replace(module, tensors={**module.tensors, _SCALES: replace(scales, shape=(*experts, *sides))})
        weights = (SwizzledWeight(**vars(weight)) for weight in super().weights(unpadded, format))
        return [replace(weight, scales=StoredMatrix(scales, *padded, weight.expert or 0)) for weight in weights]


def _layer_number(name: str) -> str:
    return next((word for word in name.split(".") if word.isdecimal()), "")


def _parsed(text: str, place: str) -> dict[str, object]:
    try:
        if isinstance(entry := json.loads(text), dict):
            return entry
    except (ValueError, RecursionError):
        pass
    raise UsageError(f"{place} is no JSON object")


def _format(entry: Config, module: StoredModule) -> WeightFormat | None:
    kind, data = entry.need("_type", str), entry.section("_data")
    roles = tuple(f"_weight_{name}" for name in entry.texts("_tensor_data_names"))
    if kind == "Tensor":
        return None
    if kind == "Float8Tensor":
        codes = module.tensors.get(_CODES)
        if codes and codes.dtype.startswith("F8") and codes.dtype not in E4M3_BYTES:
            raise entry.unknown(f"torchao's Float8Tensor of {codes.dtype}", "that of F8_E4M3")
        format = WeightFormat(recipe_for(f"fp8:block={_block(data, codes)}", data), _FP8_CODES, _FLOAT_SCALES)
    elif kind in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
        format = _unpacked_integers(data, module, _ZERO_POINTS in roles)
    elif kind == "Int4Tensor":
        recipe = integers_for(4, "minmax", _block(data, None), data)
        offsets = Slot(_ZERO_POINTS, ANY_FLOAT)
        format = WeightFormat(recipe, Slot(_CODES, ("I8", "U8")), _FLOAT_SCALES, NIBBLES, offsets=offsets)
        format = replace(format, transposed_scales=True, follows_a_rule=False)
    elif kind == "MXTensor":
        element, size = data.section("elem_dtype").need("_data", str), data.need("block_size", int)
        if element not in _MX or size != 32:
            raise entry.unknown(f"torchao's MXTensor of {element} in blocks of {size}", "MXFP8 and MXFP4")
        format = _MX[element]
    elif kind == "NVFP4Tensor":
        format = _NVFP4
        if "_weight_per_tensor_scale" in roles:
            format = replace(format, recipe=Recipe.parse("nvfp4"), second_level="_weight_per_tensor_scale")
    else:
        raise entry.unknown(f"torchao's {kind}", _KNOWN)
    input_scale = next((role for role in roles if role.endswith(("act_quant_scale", "act_per_tensor_scale"))), None)
    return replace(format, input_scale=input_scale, needs=roles, extras=roles)


def _unpacked_integers(data: Config, module: StoredModule, has_zero_points: bool) -> WeightFormat:
    """Nothing in the header says whether they are symmetric, and their zero points are then stored as zeros."""
    dtype = data.section("target_dtype").get("_data", str) or ("int7" if data.get("reduce_range", bool) else "int8")
    if not dtype.removeprefix("int").isdecimal():
        raise data.unknown(f"torchao's codes of {dtype}", "int2 to int8")
    stored = module.tensors.get(_ZERO_POINTS)
    rule = "minmax" if stored and stored.read().any() else "centered"
    recipe = integers_for(int(dtype.removeprefix("int")), rule, _block(data, module.tensors.get(_CODES)), data)
    zero_points = Slot(_ZERO_POINTS, ("I8", "I32")) if has_zero_points else None
    return WeightFormat(recipe, Slot(_CODES, ("I8",)), _FLOAT_SCALES, zero_points=zero_points)


def _block(data: Config, codes: Stored | None) -> str:
    sizes = data.need("block_size", list[int])
    if len(sizes) < 2:
        raise data.broken("block_size", "must have a size for each axis")
    rows, columns = sizes[-2:]
    height, width = codes.shape[-2:] if codes and len(codes.shape) > 1 else (0, 0)
    if (rows, columns) == (height, width):
        return "tensor"
    # A stack may lie on its side.
    return "row" if (rows, columns) in ((1, width), (height, 1)) else f"{rows}x{columns}"
