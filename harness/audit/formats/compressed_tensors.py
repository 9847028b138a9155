"""compressed-tensors, which llm-compressor writes."""

import re
from dataclasses import replace

from ....backends.spec.recipes import Recipe
from ..folder import Folder, Module
from ..names import spellings
from ..settings import Settings
from ..weights import Scheme, Slot
from .base import ANY_FLOAT, E4M3_BYTES, E8M0_BYTES, FP8_CODES, Reader, recipe_for

_FORMATS = (
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
)
_NIBBLES = Slot("weight_packed", ("U8",))
_FLOAT_SCALES = Slot("weight_scale", ANY_FLOAT)
_EXPONENTS = Slot("weight_scale", E8M0_BYTES)
_EXTRAS = ("weight_shape", "weight_zero_point", "weight_g_idx", "input_zero_point", "output_zero_point")
_CLASS = re.compile(r"[A-Z]\w*")


class CompressedTensors(Reader):
    name = "compressed-tensors"
    producers = ("compressed_tensors",)
    lists_every_exclusion = True

    def __init__(self, folder: Folder, settings: Settings) -> None:
        super().__init__(folder, settings)
        if (sparsity := settings.section("sparsity_config").get("format", str)) not in (None, "dense"):
            raise settings.unknown(f"the sparse format {sparsity}", ", ".join(_FORMATS))
        self.exclusions[settings.place_of("ignore")] = settings.patterns("ignore")
        self._by_target: dict[str, Scheme] = {}
        settings.need("config_groups", dict)
        groups = settings.section("config_groups")
        for group in map(groups.section, groups.values):
            if group.section("weights"):
                scheme = _scheme(group, group.get("format", str) or settings.need("format", str))
                self._by_target |= dict.fromkeys(group.patterns("targets"), scheme)
        self._expressions = sorted(target for target in self._by_target if target.startswith("re:"))
        self._classes = [target for target in self._by_target if _CLASS.fullmatch(target)]

    def scheme_of(self, module: Module) -> Scheme | None:
        """A name goes before an expression, and that before a class. A file does not say what class a module has."""
        for name in spellings(module.name):
            if name in self._by_target:
                return self._by_target[name]
            if target := next((each for each in self._expressions if self.excludes(each, name)), None):
                return self._by_target[target]
        usual = "Embedding" if "embed" in module.name else "Linear"
        if usual in self._classes:
            return self._by_target[usual]
        others = [name for name in self._classes if name not in ("Embedding", "Linear")]
        return self._by_target[others[0]] if others and module.is_quantized else None

    def excludes(self, pattern: str, name: str) -> bool:
        return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else pattern == name


def _scheme(group: Settings, format: str) -> Scheme:
    if format not in _FORMATS:
        raise group.unknown(f"compressed-tensors' format {format}", ", ".join(_FORMATS))
    scheme = replace(_weight_scheme(group.section("weights"), format), extras=_EXTRAS)
    inputs = group.section("input_activations")
    dynamic = inputs.values.get("dynamic")
    if inputs and inputs.get("strategy", str) == "tensor_group" and dynamic is not True:
        return replace(scheme, input_scale="input_global_scale")
    return replace(scheme, input_scale="input_scale") if inputs and not dynamic else scheme


def _weight_scheme(weights: Settings, format: str) -> Scheme:
    element = f"{weights.get('type', str) or 'int'}{weights.need('num_bits', int)}"
    block = _block(weights)
    if (element, block) == ("float4", "1x16"):
        scales = Slot("weight_scale", E4M3_BYTES)
        return Scheme(Recipe.parse("nvfp4"), _NIBBLES, scales, "low", second_level="weight_global_scale", encodes=True)
    if (element, block) == ("float4", "1x32"):
        return Scheme(Recipe.parse("mxfp4:rule=even"), _NIBBLES, _EXPONENTS, "low")
    if element == "float8" and (format == "mxfp8-quantized" or weights.get("scale_dtype", str) == "torch.uint8"):
        return Scheme(Recipe.parse("mxfp8:rule=even"), FP8_CODES, _EXPONENTS)
    if element == "float8":
        return Scheme(recipe_for(f"fp8:block={block}", weights), FP8_CODES, _FLOAT_SCALES)
    if element not in ("int4", "int8"):
        raise weights.unknown(f"{element} weights in blocks of {block}", "NVFP4, MXFP4, MXFP8, FP8, INT4 and INT8")
    rule = "minmax" if weights.get("symmetric", bool) is False else "centered"
    recipe = recipe_for(f"{element}:rule={rule},block={block}", weights)
    if format == "pack-quantized":
        return Scheme(recipe, Slot("weight_packed", ("I32",)), _FLOAT_SCALES, "int32", unsigned=True)
    return Scheme(recipe, Slot("weight", ("I8",)), _FLOAT_SCALES)


def _block(weights: Settings) -> str:
    size = weights.get("group_size", int)
    strategy = weights.get("strategy", str) or ("tensor" if size is None else "group" if size > 0 else "channel")
    if strategy in ("group", "tensor_group"):
        return f"1x{weights.need('group_size', int)}"
    if strategy == "block":
        return weights.tile("block_structure")
    if strategy not in ("tensor", "channel"):
        raise weights.unknown(f"the strategy {strategy}", "tensor, channel, group, tensor_group and block")
    return "row" if strategy == "channel" else "tensor"
