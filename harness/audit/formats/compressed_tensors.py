"""compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ....backends.native.layouts import WHOLE_FIELDS
from ....backends.native.storage import Storage
from ....backends.spec import Recipe
from ....backends.spec.formats import INTEGERS
from ....reports.model import Verdict
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import is_of_the_language_model, last_word
from ..flaws import Flaw, Unreadable, setting_named
from ..weight import Slot, Weight, WeightFormat
from .base import (
    E4M3_SCALES,
    EXPONENTS,
    FLOAT_SCALES,
    FP8_CODES,
    NIBBLES,
    UNSIGNED_WORDS,
    Reader,
    integers_for,
    recipe_for,
)

_FORMATS = {
    "nvfp4-pack-quantized": "float4 in 1x16",
    "mxfp4-pack-quantized": "float4 in 1x32",
    "mxfp8-quantized": "float8 in 1x32",
    **dict.fromkeys(("float-quantized", "int-quantized", "naive-quantized"), r"(float8|int\d) .*"),
    "pack-quantized": r"int\d .*",
}
"""For each format, a pattern of the weights that its decompressor reads."""
_BYTES = Slot("weight_packed", ("U8",))
_ZERO_POINTS = Slot("weight_zero_point", ("I8", "I32"))
_SHAPE = Slot("weight_shape", ("I64", "I32"))
_GROUPS = Slot("weight_g_idx", ("I32", "I64"))
_EXTRAS = (_SHAPE.role, _ZERO_POINTS.role, "input_zero_point", "output_zero_point")
_CLASS = re.compile(r"[A-Z]\w*")


class CompressedTensorsReader(Reader):
    name = "compressed-tensors"
    producers = ("compressed_tensors",)
    lists_every_exclusion = True

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        if (sparsity := settings.section("sparsity_config").get("format", str)) not in (None, "dense"):
            raise settings.unknown(f"the sparse format {sparsity}", ", ".join(_FORMATS))
        self.exclusions[settings.place_of("ignore")] = settings.patterns("ignore")
        self._ignored = set(settings.texts("ignore"))
        self._ignoring_expressions = [each for each in self._ignored if each.startswith("re:")]
        self._by_target: dict[str, WeightFormat] = {}
        settings.need("config_groups", dict)
        groups = settings.section("config_groups")
        for group in map(groups.section, groups.values):
            if group.section("weights"):
                format = _format(group, group.get("format", str) or settings.need("format", str))
                self._by_target |= dict.fromkeys(group.patterns("targets"), format)
        self._expressions = sorted(target for target in self._by_target if target.startswith("re:"))
        self._classes = [target for target in self._by_target if _CLASS.fullmatch(target)]

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        """A name goes before an expression, and that before a class. A file does not say what class a module has."""
        for name in self.names_for(module.name):
            if name in self._by_target:
                return self._by_target[name]
            if target := next((each for each in self._expressions if self.excludes(each, name)), None):
                return self._by_target[target]
        usual = "Embedding" if "embed" in module.name else "Linear"
        if usual in self._classes:
            return self._by_target[usual]
        others = [name for name in self._classes if name not in ("Embedding", "Linear")]
        return self._by_target[others[0]] if others and module.is_quantized else None

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        """Earlier releases let no code lie across two words, which the number of words shows."""
        try:
            return super().weights(module, format)
        except Unreadable:
            if format.storage == UNSIGNED_WORDS and format.recipe.element.bits in WHOLE_FIELDS.widths:
                with suppress(Unreadable):
                    return super().weights(module, replace(format, storage=Storage(WHOLE_FIELDS, unsigned=True)))
            raise

    def flaws(self) -> Iterator[tuple[str, Flaw]]:
        yield from super().flaws()
        settings = self._settings
        status = settings.get("quantization_status", str)
        if status not in (None, "compressed"):
            # The first releases wrote "frozen", and no version. vLLM does not look.
            verdict = Verdict.WRONG if "version" in settings.values else Verdict.WARNING
            text = f"it is {status} and not compressed, so transformers takes the stored codes for the weights"
            yield setting_named("quantization_status"), Flaw("unusable-config", text, verdict)
        groups = settings.section("config_groups")
        for name in groups.values:
            if text := _why_unusable(groups.section(name)):
                yield setting_named(name), Flaw("unusable-config", text)
            elif flaw := _format_against_weights(groups.section(name), settings):
                yield setting_named(name), flaw
        cache = settings.section("kv_cache_scheme")
        has_cache_scales = any(
            "k_scale" in module.tensors or "output_scale" in module.tensors for module in self.folder.modules.values()
        )
        if cache and not cache.values.get("dynamic") and not has_cache_scales:
            text = "it asks for static scales for keys and values, and the checkpoint has none"
            yield setting_named("kv_cache_scheme"), Flaw("missing-input-scale", text)
        for module in self.folder.modules.values():
            if flaw := self._once_renamed(module):
                yield module.name, flaw

    def _once_renamed(self, module: StoredModule) -> Flaw | None:
        """transformers 5 renames some modules as it loads them, and not the config's lists."""
        name, weight = self.loaded_name(module.name), module.tensors.get("weight")
        is_linear = module.is_quantized or (weight and len(weight.shape) == 2 and "embed" not in last_word(name))
        if name == module.name or not is_linear:
            return None
        if self._is_targeted(module.name) != module.is_quantized or self._is_targeted(name) == module.is_quantized:
            return None
        if module.is_quantized:
            cause, fact = "excluded-yet-quantized", "which the config does not target, and so does not read its codes"
        else:
            cause, fact = "targeted-yet-unquantized", "which ignore in config.json lacks, and so expects scales for it"
        text = f"transformers 5 calls it {name}, {fact}"
        # For a language model with a tower, llm-compressor writes the old names on purpose, since vLLM needs them.
        has_a_tower = "language_model" in name + module.name or not is_of_the_language_model(name)
        if has_a_tower and re.search("Generation|CausalLM", str(self.folder.config.values.get("architectures"))):
            return Flaw("unread-by-transformers", text, Verdict.WARNING)
        return Flaw(cause, text)

    def _is_targeted(self, name: str) -> bool:
        """Of a linear layer, under just this name."""
        if name in self._ignored or any(self.excludes(each, name) for each in self._ignoring_expressions):
            return False
        by_expression = any(self.excludes(each, name) for each in self._expressions)
        return by_expression or name in self._by_target or "Linear" in self._classes

    def targets_the_head(self) -> bool:
        return bool(self.format_of(StoredModule("lm_head", {}))) and not self.excludes_the_head()

    def excludes(self, pattern: str, name: str) -> bool:
        return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else pattern == name


def _why_unusable(group: Config) -> str | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights.values.get("dynamic"):
        return "its weights are dynamic, so loaders do not read their stored scales"
    if weights and inputs and inputs.need("num_bits", int) < weights.need("num_bits", int):
        return "its inputs have fewer bits than its weights, which no server computes and which ruins a model"
    if weights and _kind(weights) == "float4 in 1x16" and weights.get("strategy", str) != "tensor_group":
        return "its weights are NVFP4, and their strategy is not tensor_group, so loaders leave out the global scale"
    return None


def _format_against_weights(group: Config, settings: Config) -> Flaw | None:
    """For a group without a format of its own, transformers goes by the weights, and others may not."""
    weights = group.section("weights")
    own = group.get("format", str)
    name = own or settings.get("format", str)
    if not weights or name not in _FORMATS or re.fullmatch(_FORMATS[name], _kind(weights)):
        return None
    text = f"its weights are {_kind(weights)} blocks, which the format {name} does not hold"
    return Flaw("unusable-config", text, Verdict.WRONG if own else Verdict.WARNING)


def _kind(weights: Config) -> str:
    return f"{_element(weights)} in {_block(weights)}"


def _element(weights: Config) -> str:
    return f"{weights.get('type', str) or 'int'}{weights.need('num_bits', int)}"


def _needs(group: Config) -> Iterator[str]:
    inputs, outputs = group.section("input_activations"), group.section("output_activations")
    if inputs and not inputs.values.get("dynamic") and inputs.get("symmetric", bool) is False:
        yield "input_zero_point"
    if outputs and not outputs.values.get("dynamic"):
        yield "output_scale"
    if group.section("weights").values.get("actorder") in ("group", "dynamic", True):
        yield "weight_g_idx"
    if group.section("weights").get("strategy", str) == "tensor_group":
        yield "weight_global_scale"


def _format(group: Config, name: str) -> WeightFormat:
    if name not in _FORMATS:
        raise group.unknown(f"compressed-tensors' format {name}", ", ".join(_FORMATS))
    format = _weight_format(group.section("weights"), name)
    format = replace(format, groups=_GROUPS, needs=tuple(_needs(group)), extras=_EXTRAS)
    inputs = group.section("input_activations")
    dynamic = inputs.values.get("dynamic")
    if inputs and inputs.get("strategy", str) == "tensor_group" and dynamic is not True:
        return replace(format, input_scale="input_global_scale")
    return replace(format, input_scale="input_scale") if inputs and not dynamic else format


def _weight_format(weights: Config, name: str) -> WeightFormat:
    element = _element(weights)
    block = _block(weights)
    if (element, block) == ("float4", "1x16"):
        return WeightFormat(
            Recipe.parse("nvfp4"), _BYTES, E4M3_SCALES, NIBBLES, second_level="weight_global_scale", encodes=True
        )
    if (element, block) == ("float4", "1x32"):
        return WeightFormat(Recipe.parse("mxfp4:rule=even"), _BYTES, EXPONENTS, NIBBLES)
    if element == "float8" and (name == "mxfp8-quantized" or weights.get("scale_dtype", str) == "torch.uint8"):
        return WeightFormat(Recipe.parse("mxfp8:rule=even"), FP8_CODES, EXPONENTS)
    if element == "float8":
        return WeightFormat(recipe_for(f"fp8:block={block}", weights), FP8_CODES, FLOAT_SCALES)
    if element not in INTEGERS:
        raise weights.unknown(f"{element} weights in blocks of {block}", "NVFP4, MXFP4, MXFP8, FP8 and INT2 to INT8")
    rule = "minmax" if weights.get("symmetric", bool) is False else "centered"
    recipe = integers_for(INTEGERS[element].bits, rule, block, weights)
    zero_points = _ZERO_POINTS if recipe.has_zero_points else None
    format = WeightFormat(recipe, Slot("weight", ("I8",)), FLOAT_SCALES, zero_points=zero_points)
    if name == "pack-quantized":
        return replace(format, codes=Slot("weight_packed", ("I32",)), storage=UNSIGNED_WORDS, stated_shape=_SHAPE)
    return format


def _block(weights: Config) -> str:
    implied = "tensor"
    if (size := weights.get("group_size", int)) is not None:
        implied = "group" if size > 0 else "channel"
    strategy = weights.get("strategy", str) or implied
    if strategy in ("group", "tensor_group"):
        return f"1x{weights.need('group_size', int)}"
    if strategy == "block":
        return weights.tile("block_structure")
    if strategy not in ("tensor", "channel"):
        raise weights.unknown(f"the strategy {strategy}", "tensor, channel, group, tensor_group and block")
    return "row" if strategy == "channel" else "tensor"
