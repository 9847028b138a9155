"""AMD's Quark. Integers in groups are stored with an axis for the inputs first, as AWQ's are."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ....backends.native.layouts import PACKINGS
from ....backends.native.storage import Storage
from ....backends.spec import Recipe
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import aliases, is_head, last_word, served_names
from ..weight import Slot, WeightFormat
from .base import E4M3_SCALES, EXPONENTS, FLOAT_SCALES, FP8_CODES, NIBBLES, Reader, integers_for, recipe_for
from .rotations import Rotations

_BYTES = Slot("weight", ("U8",))
_NVFP4 = WeightFormat(Recipe.parse("nvfp4"), _BYTES, E4M3_SCALES, NIBBLES, second_level="weight_scale_2")
_WITH_EXPONENTS = {
    "fp4": WeightFormat(Recipe.parse("mxfp4:rule=even"), _BYTES, EXPONENTS, NIBBLES),
    "fp8_e4m3": WeightFormat(Recipe.parse("mxfp8:rule=even"), FP8_CODES, EXPONENTS),
}
_PACKINGS = {"reorder": PACKINGS["awq"], "order": PACKINGS["int32"]}
_KNOWN = "int4, uint4, int8, uint8, fp8_e4m3, MXFP4, MXFP8 and NVFP4"


class QuarkReader(Reader):
    name = "Quark"
    lists_every_exclusion = True

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        export = settings.section("export")
        if (stored := export.get("weight_format", str) or "real_quantized") != "real_quantized":
            raise export.unknown(f"Quark's weight_format {stored}", "real_quantized")
        self.exclusions[settings.place_of("exclude")] = settings.patterns("exclude")
        by_type, by_name = settings.section("layer_type_quant_config"), settings.section("layer_quant_config")
        settings.need("global_quant_config", dict)
        linear = next((key for key in by_type.values if last_word(key) == "Linear"), None)
        self._usual = _format(by_type.section(linear) if linear else settings.section("global_quant_config"), export)
        self._by_pattern = {key: _format(by_name.section(key), export) for key in by_name.values}
        for method in settings.sections("algo_config"):
            if method.get("name", str) in ("rotation", "quarot"):
                self.rotations = Rotations(folder, _as_transforms(method, folder.architecture.head_dim))
                if any(map(method.values.get, ("r3", "r4", "online_r1_rotation", "trainable", "random_r2"))):
                    self.unknown_change = "the rotations that Quark trains, draws for each layer or applies as it runs"

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        """Not every release stores the zero points of a symmetric weight."""
        names = aliases(module.name)
        own = (format for pattern, format in self._by_pattern.items() if fnmatch.filter(names, pattern))
        format = next(own, self._usual)
        if format and not format.recipe.has_zero_points and "weight_zero_point" not in module.tensors:
            return replace(format, zero_points=None)
        return format

    def names_for(self, module: str) -> Iterable[str]:
        return served_names(module)

    def targets_the_head(self) -> bool:
        return bool(self.format_of(StoredModule("lm_head", {}))) and not self.excludes_the_head()

    def refusals(self) -> Iterator[tuple[str, str]]:
        if not all(map(_is_static, _stages(self._settings.section("global_quant_config"), "weight"))):
            yield "global_quant_config", "its weights are dynamic, so loaders do not read their stored scales"

    def may_convert(self, name: str) -> bool:
        """Quark never sees the draft layers, and so does not list them."""
        return self.folder.architecture.is_draft(name)

    def excludes(self, pattern: str, name: str) -> bool:
        return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else fnmatch.fnmatchcase(name, pattern)

    def vllm_excludes(self, pattern: str, name: str) -> bool:
        """It knows no globs, and needs no exclusion for the head."""
        return self.excludes(pattern, name) and (pattern.startswith("re:") or pattern == name or is_head(name))


def _as_transforms(method: Config, head_dim: int) -> Config:
    """R1 turns the residual stream and R2 each head's values. These are compressed-tensors' words for them."""

    def folded(writers: str, readers: str, size: int | None) -> dict[str, Any]:
        uses = [{"targets": [f"re:.*({writers})$"], "location": "weight_output"}]
        uses += [{"targets": [f"re:.*({readers})$"], "location": "weight_input", "inverse": True}]
        return {"type": "random-hadamard", "head_dim": size, "apply": uses}

    readers = r"([qkv]|gate|up)_proj|lm_head|\.gate"
    schemes = {
        "r1": folded("embed_tokens|(o|down)_proj", readers, method.get("rotation_size", int)),
        "r2": folded("v_proj", "o_proj", head_dim),
    }
    used = {name.upper(): scheme for name, scheme in schemes.items() if method.get(name, bool)}
    return Config(method.path, {"config_groups": used})


def _format(settings: Config, export: Config) -> WeightFormat | None:
    weight, inputs = _stages(settings, "weight"), _stages(settings, "input_tensors")
    if not weight:
        return None
    if settings.values.get("bias"):
        raise settings.unknown("Quark's quantized biases", "plain ones")
    format = _weight_format(weight, export)
    needs = ["output_scale"] if any(map(_is_static, _stages(settings, "output_tensors"))) else []
    format = replace(format, needs=tuple(needs), extras=("weight_zero_point", "input_zero_point", "output_zero_point"))
    if len(inputs) == 2 and _is_static(inputs[1]):
        return replace(format, input_scale="input_scale_2")
    return replace(format, input_scale="input_scale") if inputs and _is_static(inputs[0]) else format


def _stages(settings: Config, key: str) -> list[Config]:
    """A second stage quantizes the first one's codes or scales again."""
    if isinstance(settings.values.get(key), list):
        return settings.sections(key)
    return [settings.section(key)] if settings.section(key) else []


def _is_static(stage: Config) -> bool:
    return not stage.get("is_dynamic", bool)


def _weight_format(stages: list[Config], export: Config) -> WeightFormat:
    weight = stages[0]
    dtype, block = " and then ".join(stage.need("dtype", str) for stage in stages), _block(weight)
    scale_format = weight.get("scale_format", str)
    if (dtype, block) == ("fp4 and then fp8_e4m3", "1x16") and stages[1].get("is_scale_quant", bool):
        return _NVFP4
    if scale_format == "e8m0" and block == "1x32" and dtype in _WITH_EXPONENTS:
        return _WITH_EXPONENTS[dtype]
    if scale_format in (None, "float32"):
        if dtype == "fp8_e4m3":
            return WeightFormat(recipe_for(f"fp8:block={block}", weight), FP8_CODES, FLOAT_SCALES)
        if dtype in ("int4", "uint4", "int8", "uint8") and weight.get("zero_point_type", str) != "float32":
            return _integers(weight, dtype, block, export)
    scales = f" with {scale_format} scales" if scale_format else ""
    raise weight.unknown(f"Quark's {dtype} weights in blocks of {block}{scales}", _KNOWN)


def _integers(weight: Config, dtype: str, block: str, export: Config) -> WeightFormat:
    bits, unsigned = int(dtype[-1]), dtype.startswith("u")
    in_groups = weight.get("qscheme", str) == "per_group"
    recipe = integers_for(bits, "centered" if weight.get("symmetric", bool) else "minmax", block, weight)
    if bits == 8:
        stored, storage = "U8" if unsigned else "I8", Storage(unsigned=unsigned)
    else:
        method = export.get("pack_method", str) or "reorder"
        if method not in _PACKINGS:
            raise export.unknown(f"Quark's pack_method {method}", " and ".join(_PACKINGS))
        stored, storage = "I32", Storage(_PACKINGS[method], transposed_codes=in_groups, unsigned=unsigned)
    return WeightFormat(
        recipe,
        Slot("weight", (stored,)),
        FLOAT_SCALES,
        storage,
        transposed_codes=in_groups and bits == 8,
        transposed_scales=in_groups,
        zero_points=Slot("weight_zero_point", (stored,)),
    )


def _block(weight: Config) -> str:
    scheme, axis = weight.need("qscheme", str), weight.get("ch_axis", int)
    if scheme == "per_group" and axis in (None, 1, -1):
        size = weight.need("group_size", int)
        return "row" if size == -1 else f"1x{size}"
    if scheme == "per_channel" and not axis:
        return "row"
    if scheme == "per_block":
        return weight.tile("block_size")
    if scheme != "per_tensor":
        raise weight.unknown(f"Quark's {scheme} along the axis {axis}", "tensors, rows, tiles and groups in a row")
    return "tensor"
