"""MLX's affine and float modes. Its loader takes a module for quantized if it has scales."""

from collections.abc import Iterator
from dataclasses import replace

from ....backends.spec import Recipe
from ....reports.model import Verdict
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import common_name
from ..flaws import Flaw, setting_named
from ..weight import Slot, WeightFormat
from .base import ANY_FLOAT, UNSIGNED_WORDS, WORDS, Reader, integers_for

_CODES = Slot("weight", ("U32",))
_FLOAT_MODES = {
    mode: WeightFormat(Recipe.parse(recipe), _CODES, Slot("scales", ("U8",)), WORDS)
    for mode, recipe in {"nvfp4": "nvfp4:scale=none", "mxfp4": "mxfp4:rule=rceil", "mxfp8": "mxfp8:rule=rceil"}.items()
}
_WIDTHS = (4, 8, 6, 5, 3, 2)
_GROUP_SIZES = (64, 32, 128)
_OF_AN_ENTRY = {"bits", "group_size", "mode", "global_scale", "quantize_input"}
_USUAL_THETA = 10000


class MlxReader(Reader):
    name = "MLX"
    producers = ("mlx",)
    is_served_fused = False

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self._usual = _format(settings)
        entries = settings.values.items()
        self._own = {name: _format(settings.section(name)) for name, entry in entries if isinstance(entry, dict)}
        self._own |= {name: self._usual for name, entry in entries if entry is True and name in folder.modules}
        self._strays = {common_name(name): name for name in self._own if name not in folder.modules}
        self._possible = [*_FLOAT_MODES.values()]
        self._possible += [_affine(bits, size, settings) for size in _GROUP_SIZES for bits in _WIDTHS]
        self.exclusions["quantization in config.json"] = [name for name, entry in entries if entry is False]

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        is_quantized = module.is_quantized or "scales" in module.tensors
        format = self._own.get(module.name) or (self._inferred(module) if is_quantized else None)
        if format and format.recipe.family == "nvfp4" and "global_scale" in module.tensors:
            return replace(format, recipe=Recipe.parse("nvfp4"), second_level="global_scale", is_amax=True)
        return format

    def demands(self, name: str) -> bool:
        return name in self._own

    def flaws(self) -> Iterator[tuple[str, Flaw]]:
        yield from super().flaws()
        architecture = self.folder.architecture
        theta = architecture.config.section("rope_parameters").values.get("rope_theta", _USUAL_THETA)
        if theta != _USUAL_THETA and architecture.setting("rope_theta") is None:
            text = f"it is {theta} under rope_parameters, where mlx-lm 0.32 does not look for it in most models"
            yield setting_named("rope_theta"), Flaw("unusable-config", text, Verdict.WARNING)
        for name, module in self.folder.modules.items():
            if name not in self._own and (format := self._inferred(module)) != self._usual:
                stray = self._strays.get(common_name(name))
                entry = f"its entry in quantization is named {stray}" if stray else "quantization has no entry for it"
                text = f"it is {format.label}, and {entry}, so loaders that do not go by its shapes expect"
                yield name, Flaw("unusable-config", f"{text} {self._usual.label}", Verdict.WARNING)

    def refusals(self) -> Iterator[tuple[str, str]]:
        if "group_size" not in self._settings.values:
            yield "group_size", "it is missing from quantization, and mlx-lm needs it"
        for name, entry in self._settings.values.items():
            if isinstance(entry, dict) and (unknown := entry.keys() - _OF_AN_ENTRY):
                yield "quantization", f"the entry for {name} has the key {min(unknown)}, which mlx-lm does not take"
        unseen = [file.name for file in self.folder.files if not file.name.startswith("model")]
        if unseen and self.folder.architecture.generates_text:
            yield "all", f"mlx-lm reads only files that are named model*.safetensors, and so not {unseen[0]}"

    def excludes(self, pattern: str, name: str) -> bool:
        return pattern == name

    def _inferred(self, module: StoredModule) -> WeightFormat:
        """For a module without an entry. Its shapes give only the bits of a group, and the model's code the rest."""
        codes, scales = module.tensors.get("weight"), module.tensors.get("scales")
        if not (codes and scales and codes.count and scales.count and codes.shape and scales.shape):
            return self._usual

        def columns(format: WeightFormat) -> int:
            return scales.shape[-1] * format.recipe.block[1]

        def fits(format: WeightFormat) -> bool:
            fills_the_words = columns(format) * format.recipe.element.bits == 32 * codes.shape[-1]
            return fills_the_words and scales.dtype in format.scales.dtypes

        stray = self._own.get(self._strays.get(common_name(module.name), ""))
        if stated := next((each for each in (stray, self._usual) if each and fits(each)), None):
            return stated
        architecture = self.folder.architecture
        widths = {*architecture.sizes_named("_size$|_dim$|_rank$").values()}
        widths.add(architecture.size("num_attention_heads") * architecture.head_dim)
        return next((each for each in self._possible if fits(each) and columns(each) in widths), self._usual)


def _format(settings: Config) -> WeightFormat:
    mode = settings.get("mode", str) or "affine"
    if mode == "affine":
        return _affine(settings.get("bits", int) or 4, settings.get("group_size", int) or 64, settings)
    if mode not in _FLOAT_MODES:
        raise settings.unknown(f"MLX's mode {mode}", ", ".join(("affine", *_FLOAT_MODES)))
    recipe = _FLOAT_MODES[mode].recipe
    for key, value in (("bits", recipe.element.bits), ("group_size", recipe.block[1])):
        if (stated := settings.get(key, int)) not in (None, value):
            raise settings.broken(key, f"is {stated}, and {mode} has {value}")
    return _FLOAT_MODES[mode]


def _affine(bits: int, group_size: int, settings: Config) -> WeightFormat:
    return WeightFormat(
        integers_for(bits, "minmax", f"1x{group_size}", settings),
        _CODES,
        Slot("scales", ANY_FLOAT),
        UNSIGNED_WORDS,
        offsets=Slot("biases", ANY_FLOAT),
        signed_scales=True,
        follows_a_rule=False,
    )
