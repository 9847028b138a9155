"""bitsandbytes' LLM.int8(), and its 4-bit codebooks.

A codebook's blocks run over the flattened weight, whose shape is in a state of JSON bytes.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....backends.errors import one_line
from ....backends.native.layouts import PACKINGS
from ....backends.native.storage import Storage
from ....backends.spec import Recipe
from ....backends.spec.codebooks import CODEBOOKS
from ....backends.spec.grid import ceil_div
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import is_head
from ..files.tensors import Stored, StoredMatrix
from ..flaws import Flaw, Unreadable
from ..weight import Slot, Weight, WeightFormat
from .assembly import filled
from .base import ANY_FLOAT, Reader

_CODES = Slot("weight", ("U8", *ANY_FLOAT))
_SCALES = Slot("weight.absmax", ("F32",))
_MAP = Slot("weight.quant_map", ("F32",))
_NESTED = (Slot("weight.nested_absmax", ("F32",)), Slot("weight.nested_quant_map", ("F32",)))
_STATE = "weight.quant_state.bitsandbytes__"
_LARGEST_STATE = 4096
_NESTED_BLOCK = 256
_NESTED_STEP = 1 / 64
"""No two neighbours of the map that holds nested scales are further apart."""
_INT8 = WeightFormat(
    Recipe.parse("int8"),
    Slot("weight", ("I8",)),
    Slot("SCB", ("F32",)),
    Storage(amaxes_for_scales=True),
    extras=("weight_format",),
)


@dataclass(frozen=True)
class FlatWeight(Weight):
    nested_scales: Stored | None = None
    offset: float = 0.0

    @property
    def row_multiple(self) -> int:
        return math.lcm(32, self.grid.size // math.gcd(self.grid.size, self.shape[1]))

    def code_bytes(self, rows: range) -> Tensor:
        columns = self.shape[1]
        data = self.codes.stored.read_bytes(rows.start * columns // 2, ceil_div(len(rows) * columns, 2))
        return data.view(1 if columns % 2 else len(rows), -1)

    def stored_scales(self, rows: range) -> Tensor:
        scales = self.scales.stored.read(self.scale_rows(rows))
        if self.nested_scales:
            scales = CODEBOOKS["dynamic"].decode(scales) * self._outer(self.nested_scales, rows) + self.offset
        return scales

    def scale_slack(self, rows: range) -> Tensor | None:
        return self._outer(self.nested_scales, rows) * _NESTED_STEP if self.nested_scales else None

    def scale_rows(self, rows: range) -> range:
        return range(rows.start * self.shape[1] // self.grid.size, ceil_div(rows.stop * self.shape[1], self.grid.size))

    def _outer(self, stored: Stored, rows: range) -> Tensor:
        blocks = self.scale_rows(rows)
        outer = stored.read(range(blocks.start // _NESTED_BLOCK, ceil_div(blocks.stop, _NESTED_BLOCK)))
        return outer.repeat_interleave(_NESTED_BLOCK)[blocks.start % _NESTED_BLOCK :][: len(blocks)]


class _OfBitsandbytes(Reader):
    name = "bitsandbytes"
    producers = ("bitsandbytes_cpu", "bitsandbytes")
    is_served_fused = False
    quantizes_experts = False

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self.note_exclusions(settings, ("llm_int8_skip_modules",))

    def demands(self, name: str) -> bool:
        """transformers spares the head only where the config has no list."""
        return is_head(name) and bool(self.exclusions)

    def targets_the_head(self) -> bool:
        return self.demands("lm_head") and not self.excludes_the_head()

    def refusals(self) -> Iterator[tuple[str, str]]:
        values = self._settings.values
        if type(threshold := values.get("llm_int8_threshold")) is int:
            yield "llm_int8_threshold", f"it is {threshold}, and transformers takes only a float, such as {threshold}.0"
        if values.get("load_in_8bit") and values.get("llm_int8_has_fp16_weight"):
            yield "llm_int8_has_fp16_weight", "it is true, so loaders take the stored codes for 16-bit weights"


class BitsandbytesReader(_OfBitsandbytes):
    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self._map = settings.get("bnb_4bit_quant_type", str) or "fp4"
        if self._map not in ("nf4", "fp4"):
            raise settings.unknown(f"bitsandbytes' {self._map}", "nf4 and fp4")
        extras = (_STATE + self._map, *(slot.role for slot in (_MAP, *_NESTED)))
        recipe = Recipe.parse(f"codebook:map={self._map}")
        self._format = WeightFormat(recipe, _CODES, _SCALES, Storage(PACKINGS["high"]), extras=extras)

    def format_of(self, module: StoredModule) -> WeightFormat:
        return self._format

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        nested = _SCALES.role in module.tensors and module.tensors[_SCALES.role].dtype == "U8"
        slots = [_CODES, Slot(_STATE + self._map, ("U8",)), _MAP]
        slots += [Slot(_SCALES.role, ("U8",)), *_NESTED] if nested else [_SCALES]
        codes, state, values, scales, *inner = filled(module, slots)
        shape, recipe, offset = self._read_state(state, nested)
        blocks = ceil_div(math.prod(shape), recipe.block[1])
        _check_count(codes, codes.size, ceil_div(math.prod(shape), 2), shape)
        _check_count(scales, scales.count, blocks, shape)
        _check_map(values, self._map)
        if nested:
            _check_count(inner[0], inner[0].count, ceil_div(blocks, _NESTED_BLOCK), shape)
            _check_map(inner[1], "dynamic")
        weight = FlatWeight(
            module.name,
            replace(format, recipe=recipe),
            format.storage,
            shape,
            StoredMatrix(codes, 1, codes.count),
            StoredMatrix(scales, 1, blocks),
            nested_scales=inner[0] if nested else None,
            offset=offset,
        )
        return [weight]

    def _read_state(self, stored: Stored, nested: bool) -> tuple[tuple[int, int], Recipe, float]:
        try:
            state = json.loads(stored.read_bytes(0, min(stored.size, _LARGEST_STATE)).numpy().tobytes())
            *leading, columns = map(int, state["shape"])
            rows = math.prod(leading)
            recipe = Recipe.parse(f"codebook:map={state['quant_type']},block={state['blocksize']},nested={nested}")
            if recipe["map"] != self._map or min(rows, columns) < 1:
                raise ValueError(f"it describes {rows}x{columns} codes of {recipe['map']}")
            if state.get("nested_blocksize") != (_NESTED_BLOCK if nested else None):
                raise ValueError("its nested_blocksize does not fit the stored scales")
            return (rows, columns), recipe, float(state["nested_offset"]) if nested else 0.0
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise Unreadable(Flaw("damaged-state", f"its quant_state is damaged ({one_line(error)})")) from None


class BitsandbytesInt8Reader(_OfBitsandbytes):
    def format_of(self, module: StoredModule) -> WeightFormat:
        return _INT8

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        if (order := module.tensors.get("weight_format")) and order.read().any():
            text = "weight_format says that its codes are in a GPU's own order, which bitsandbytes no longer loads"
            raise Unreadable(Flaw("damaged-state", text))
        return super().weights(module, format)


def _check_count(stored: Stored, found: int, needed: int, shape: tuple[int, int]) -> None:
    if found != needed:
        text = f"{stored.name} holds {found:,} values, where {shape[0]}x{shape[1]} codes need {needed:,}"
        raise Unreadable(Flaw("wrong-shape", text))


def _check_map(stored: Stored, name: str) -> None:
    """Releases differ in how many digits they give the maps' values."""
    values = torch.tensor(CODEBOOKS[name].values)
    if stored.count != len(values) or not torch.allclose(stored.read(), values, rtol=0, atol=1e-4):
        raise Unreadable(Flaw("damaged-state", f"{stored.name} is not the {name} map"))
