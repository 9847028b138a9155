"""`quant_method: fp8`: DeepSeek's tiles, or one scale for each tensor. `weight_scale_inv` multiplies too."""

from collections.abc import Iterable
from dataclasses import replace

from ....backends.spec import Recipe
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import served_names
from ..weight import Slot, WeightFormat
from .base import ANY_FLOAT, E8M0_BYTES, FP8_CODES, NIBBLES, Reader, recipe_for

_FP4_EXPERTS = WeightFormat(
    Recipe.parse("mxfp4:rule=rceil"), Slot("weight", ("U8", "I8")), Slot("weight_scale_inv", E8M0_BYTES), NIBBLES
)


class Fp8Reader(Reader):
    name = "DeepSeek-style FP8"
    producers = ("deepgemm",)

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self.note_exclusions(settings, ("modules_to_not_convert", "ignored_layers"))
        stated = (settings.get("store_dtype", str), settings.get("expert_dtype", str))
        experts = next(filter(None, stated), None) or folder.architecture.setting("expert_dtype") or "fp8"
        if experts not in ("fp8", "fp4", "mxfp4"):
            raise settings.unknown(f"the expert_dtype {experts}", "fp8, fp4 and mxfp4")
        self._has_fp4_experts = experts != "fp8"
        self._tiled = settings.get("weight_block_size", list) is not None
        block = settings.tile("weight_block_size") if self._tiled else "tensor"
        pow2 = settings.get("scale_fmt", str) == "ue8m0"
        self._format = WeightFormat(
            recipe_for(f"fp8:block={block},pow2={pow2}", settings),
            FP8_CODES,
            Slot("weight_scale_inv", (*ANY_FLOAT, *E8M0_BYTES) if pow2 else (*ANY_FLOAT, "F8_E8M0")),
            input_scale="input_scale" if settings.get("activation_scheme", str) == "static" else None,
        )

    def format_of(self, module: StoredModule) -> WeightFormat:
        """vLLM and transformers have their own names for the scales of a whole tensor, and of a stack."""
        is_fp4 = self._has_fp4_experts and ".experts." in module.name
        format = _FP4_EXPERTS if is_fp4 else self._format
        roles = ["scale_inv", "scale"] if self._tiled else ["scale_inv", "weight_scale"]
        for role in [*roles, "weight_scale"] if is_fp4 else roles:
            if role in module.tensors:
                format = replace(format, scales=format.scales._replace(role=role))
        if format.input_scale and "activation_scale" in module.tensors:
            return replace(format, input_scale="activation_scale")
        return format

    def vllm_excludes(self, pattern: str, name: str) -> bool:
        return pattern == name

    def names_for(self, module: str) -> Iterable[str]:
        return served_names(module)
