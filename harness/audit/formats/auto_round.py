"""`quant_method: auto-round`. Its `packing_format` says in which other producer's layout the tensors are."""

from dataclasses import replace

from ....backends.spec import Recipe
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import aliases, common_name, is_head, layer_and_kind
from ..weight import Slot, WeightFormat
from .base import (
    ANY_FLOAT,
    E4M3_SCALES,
    EXPONENTS,
    FLOAT_SCALES,
    FP8_CODES,
    NIBBLES,
    Reader,
    compiled,
    recipe_for,
)
from .words import IntegerScheme, awq_format, gptq_format

_BYTES = Slot("weight_packed", ("U8",))
_BLOCK_SCALED = {
    ("mx_fp", 4, 32): WeightFormat(Recipe.parse("mxfp4"), _BYTES, EXPONENTS, NIBBLES),
    ("mx_fp", 8, 32): WeightFormat(Recipe.parse("mxfp8"), FP8_CODES, EXPONENTS),
    ("nv_fp", 4, 16): WeightFormat(
        Recipe.parse("nvfp4"), _BYTES, E4M3_SCALES, NIBBLES, second_level="weight_global_scale", encodes=True
    ),
}
_KNOWN = "its integers with 16-bit inputs, MXFP4, MXFP8, NVFP4 and FP8"


class AutoRoundReader(Reader):
    name = "auto-round"

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        if settings.values.get("rotation_config"):
            raise settings.unknown("auto-round's rotations", "those of compressed-tensors")
        self.note_exclusions(settings, ("modules_to_not_convert",))
        self._usual = _format(settings)
        self._blocks = _blocks(settings)
        extra = settings.section("extra_config")
        self._own = {key: _format(extra.section(key).over(settings)) for key in extra.values}
        self._by_name = {_plainly(key): format for key, format in self._own.items()}
        modules = set(map(_plainly, folder.modules))
        expressions = ((compiled(key.removeprefix(".*")) or compiled(key), key) for key in self._own)
        self._expressions = [(found, key) for found, key in expressions if found and _plainly(key) not in modules]

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        """A name goes before an expression. Outside the blocks only what has an entry is quantized."""
        if _plainly(module.name) in self._by_name:
            return self._by_name[_plainly(module.name)]
        names = aliases(module.name)
        if key := next((key for found, key in self._expressions if any(map(found.search, names))), None):
            return self._own[key]
        if self._blocks:
            return self._usual if any(name.startswith(self._blocks) for name in self.names_for(module.name)) else None
        return self._usual if layer_and_kind(module.name)[0] else None

    def demands(self, name: str) -> bool:
        return name in self._own and not (is_head(name) and self.folder.architecture.ties_embeddings)


def _plainly(name: str) -> str:
    """Loaders rename the modules of a layer in the config as they do in the files, and not the head."""
    return common_name(name) if layer_and_kind(name)[0] else name


def _blocks(settings: Config) -> tuple[str, ...]:
    """How the names of quantized modules start."""
    for key in ("quant_block_list", "block_name_to_quantize", "to_quant_block_names"):
        if isinstance(names := settings.values.get(key), str):
            return tuple(name.strip() for name in names.split(","))
        if names:
            return tuple(settings.nested_texts(key))
    return ()


def _format(settings: Config) -> WeightFormat | None:
    """None for what is left as it is."""
    bits = settings.need("bits", int)
    if bits >= 16:
        return None
    data_type = settings.get("data_type", str) or "int"
    has_quantized_inputs = (settings.get("act_bits", int) or 16) < 16
    if data_type.startswith("int") and not has_quantized_inputs:
        return _integers(settings)
    if data_type in ("fp", "fp8") and bits == 8:
        is_static = has_quantized_inputs and settings.get("act_dynamic", bool) is False
        return replace(_fp8(settings), input_scale="input_scale" if is_static else None)
    format = _BLOCK_SCALED.get((data_type[:5], bits, settings.get("group_size", int) or 0))
    if format is None or "e5m" in data_type:
        inputs = " and quantized inputs" if has_quantized_inputs else ""
        raise settings.unknown(f"auto-round's {data_type} with {bits} bits{inputs}", _KNOWN)
    return replace(format, input_scale="input_global_scale" if format.second_level and has_quantized_inputs else None)


def _integers(settings: Config) -> WeightFormat:
    packing = settings.first(("packing_format", "backend"), str) or "auto"
    packing = "auto_round:auto_gptq" if packing == "auto" else packing
    scheme = replace(IntegerScheme().updated(settings), desc_act=False)
    if "awq" in packing:
        format = awq_format(scheme, settings)
    elif "gptq" in packing or packing in ("auto_round", "auto_round:exllamav2", "auto_round:triton"):
        format = gptq_format(scheme, settings, minus_one="gptq" in packing and "gptqmodel" not in packing)
    else:
        raise settings.unknown(f"auto-round's integers in the packing_format {packing}", "GPTQ's and AWQ's packings")
    return replace(format, signed_scales=scheme.sym)


def _fp8(settings: Config) -> WeightFormat:
    if isinstance(settings.values.get("group_size"), list):
        recipe = recipe_for(f"fp8:block={settings.tile('group_size')}", settings)
        return WeightFormat(recipe, FP8_CODES, Slot("weight_scale_inv", ANY_FLOAT))
    size = settings.need("group_size", int)
    block = {0: "tensor", -1: "row"}.get(size, f"1x{size}")
    return WeightFormat(recipe_for(f"fp8:block={block}", settings), FP8_CODES, FLOAT_SCALES)
