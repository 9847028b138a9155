"""MLX's float modes. Its loader takes a module for quantized if it has scales."""

from dataclasses import replace

from ....backends.spec import Recipe
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..weight import Slot, WeightFormat
from .base import Reader

_RECIPES = {"nvfp4": "nvfp4:scale=none", "mxfp4": "mxfp4:rule=rceil", "mxfp8": "mxfp8:rule=rceil"}


class MlxReader(Reader):
    name = "MLX"
    producers = ("mlx",)
    is_served_fused = False

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self._usual = _format(settings)
        entries = settings.values.items()
        self._own = {name: _format(settings.section(name)) for name, entry in entries if isinstance(entry, dict)}
        self.exclusions["quantization in config.json"] = [name for name, entry in entries if entry is False]

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        is_quantized = module.is_quantized or "scales" in module.tensors
        format = self._own.get(module.name, self._usual if is_quantized else None)
        if format and format.recipe.family == "nvfp4" and "global_scale" in module.tensors:
            return replace(format, recipe=Recipe.parse("nvfp4"), second_level="global_scale", is_amax=True)
        return format

    def excludes(self, pattern: str, name: str) -> bool:
        return pattern == name


def _format(settings: Config) -> WeightFormat:
    mode = settings.get("mode", str) or "affine"
    if mode not in _RECIPES:
        module = settings.prefix.removeprefix("quantization.").removesuffix(".")
        raise settings.unknown(f"MLX's {mode} mode, which {module or 'the model'} has", ", ".join(_RECIPES))
    recipe = Recipe.parse(_RECIPES[mode])
    for key, value in (("bits", recipe.element.bits), ("group_size", recipe.block[1])):
        if (stated := settings.get(key, int)) not in (None, value):
            raise settings.broken(key, f"is {stated}, and {mode} has {value}")
    return WeightFormat(recipe, Slot("weight", ("U32",)), Slot("scales", ("U8",)), "int32")
