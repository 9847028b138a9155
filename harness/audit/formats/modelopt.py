"""NVIDIA's Model Optimizer. It describes a checkpoint twice, and loaders differ in which file they read."""

import fnmatch
from dataclasses import replace

from ....backends.errors import UsageError
from ....backends.native.layouts import PACKINGS
from ....backends.native.storage import Storage
from ....backends.spec import Recipe
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import parent_of, spellings
from ..weight import Slot, WeightFormat
from .base import E4M3_SCALES, EXPONENTS, FLOAT_SCALES, FP8_CODES, NIBBLES, Reader, recipe_for
from .fp8 import Fp8Reader

SIDE_FILE = "hf_quant_config.json"

_BYTES = Slot("weight", ("U8",))

_NVFP4 = WeightFormat(Recipe.parse("nvfp4"), _BYTES, E4M3_SCALES, NIBBLES, second_level="weight_scale_2")
_MXFP4 = WeightFormat(Recipe.parse("mxfp4:rule=rceil"), _BYTES, EXPONENTS, NIBBLES)
_INT4 = WeightFormat(Recipe.parse("int4:block=1x128"), _BYTES, FLOAT_SCALES, Storage(PACKINGS["rows"]))
_INT8 = WeightFormat(Recipe.parse("int8"), Slot("weight", ("I8",)), FLOAT_SCALES)


def _static(format: WeightFormat) -> WeightFormat:
    return replace(format, input_scale="input_scale")


_FORMATS = {
    "NVFP4": _static(_NVFP4),
    "NVFP4_AWQ": _static(_NVFP4),
    "W4A16_NVFP4": _NVFP4,
    "FP8": _static(WeightFormat(Recipe.parse("fp8:block=tensor"), FP8_CODES, FLOAT_SCALES)),
    "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat(Recipe.parse("fp8:block=row"), FP8_CODES, FLOAT_SCALES),
    "FP8_PB_WO": WeightFormat(Recipe.parse("fp8:block=128x128"), FP8_CODES, FLOAT_SCALES),
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _static(_MXFP4),
    "MXFP8": WeightFormat(Recipe.parse("mxfp8:rule=rceil"), FP8_CODES, EXPONENTS),
    "W4A16_AWQ": _INT4,
    "W4A8_AWQ": replace(_static(_INT4), extras=("weight_scale_2",)),
    "W8A16": _INT8,
    "W8A8_SQ_PER_CHANNEL": _static(_INT8),
}


class ModeloptReader(Reader):
    name = "ModelOpt"
    producers = ("modelopt",)
    lists_every_exclusion = True
    role_of_input_factors = "pre_quant_scale"

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        sources = [settings.section("quantization") or settings]
        if (folder.path / SIDE_FILE).exists():
            sources.insert(0, Config.read(folder.path / SIDE_FILE).section("quantization"))
        first, *others = [source for source in sources if source] or sources
        algorithm = first.need("quant_algo", str).upper()
        for other in others:
            if (stated := (other.get("quant_algo", str) or algorithm).upper()) != algorithm:
                raise UsageError(f"{folder.path}: quant_algo is {algorithm} in {SIDE_FILE} and {stated} in config.json")
        # Where some layers of an FP8 model were quantized anew, those that ModelOpt excludes are still FP8.
        self._beneath = Fp8Reader(folder, settings) if settings.get("quant_method", str) == "fp8" else None
        for source in () if self._beneath and algorithm == "MIXED_PRECISION" else (first, *others):
            self.note_exclusions(source, ("exclude_modules", "ignore"))

        self._everywhere = None
        self._by_layer = {}
        if algorithm == "MIXED_PRECISION":
            first.need("quantized_layers", dict)
            layers = first.section("quantized_layers")
            self._by_layer = {name: _format(layers.section(name)) for name in layers.values}
        else:
            self._everywhere = _format(first)
            if _takes_no_input_scales(settings):
                self._everywhere = replace(self._everywhere, input_scale=None)

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        format = self._everywhere or self._entry_for(module.name)
        if format is None:
            return self._beneath.format_of(module) if self._beneath and module.is_quantized else None
        if format.recipe.family == "mxfp8" and "weight_scale_inv" in module.tensors:
            return replace(format, scales=EXPONENTS._replace(role="weight_scale_inv"))
        return format

    def excludes(self, pattern: str, name: str) -> bool:
        return fnmatch.fnmatchcase(name, pattern) if "*" in pattern else pattern == name

    def vllm_excludes(self, pattern: str, name: str) -> bool:
        return self.excludes(pattern, name) or pattern in name

    def _entry_for(self, name: str) -> WeightFormat | None:
        """An entry may stand for all the experts of a layer."""
        while name:
            if format := next(filter(None, map(self._by_layer.get, spellings(name))), None):
                return format
            name = parent_of(name)
        return None


def _format(settings: Config) -> WeightFormat:
    algorithm = settings.need("quant_algo", str).upper()
    if algorithm not in _FORMATS:
        raise settings.unknown(f"ModelOpt's {algorithm}", ", ".join(_FORMATS))
    format = _FORMATS[algorithm]
    size = settings.get("group_size", int)
    if size and format.recipe.family == "int4":
        return replace(format, recipe=recipe_for(f"int4:block=1x{size}", settings))
    if size and format.recipe.scale_format and size != format.recipe.block[1]:
        raise settings.unknown(f"{algorithm} with a group_size of {size}", f"groups of {format.recipe.block[1]}")
    return format


def _takes_no_input_scales(settings: Config) -> bool:
    """Weight-only NVFP4 has been exported as plain NVFP4, with groups that say nothing of activations."""
    groups = settings.section("config_groups")
    return bool(groups) and not any(groups.section(name).section("input_activations") for name in groups.values)
