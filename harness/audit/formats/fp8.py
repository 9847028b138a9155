"""`quant_method: fp8`: DeepSeek's tiles, or one scale for each tensor. `weight_scale_inv` multiplies too."""

from dataclasses import replace

from ..folder import Folder, Module
from ..settings import Settings
from ..weights import Scheme, Slot
from .base import ANY_FLOAT, E8M0_BYTES, FP8_CODES, Reader, recipe_for


class Fp8(Reader):
    name = "DeepSeek-style FP8"
    producers = ("deepgemm",)

    def __init__(self, folder: Folder, settings: Settings) -> None:
        super().__init__(folder, settings)
        self.note_exclusions(settings, ("modules_to_not_convert", "ignored_layers"))
        if (element := settings.get("fmt", str) or "e4m3") != "e4m3":
            raise settings.unknown(f"the fmt {element}", "e4m3")
        if (experts := folder.setting("expert_dtype")) not in (None, "fp8"):
            raise settings.unknown(f"the expert_dtype {experts}", "fp8")
        self._tiled = settings.get("weight_block_size", list) is not None
        block = settings.tile("weight_block_size") if self._tiled else "tensor"
        pow2 = settings.get("scale_fmt", str) == "ue8m0"
        self._scheme = Scheme(
            recipe_for(f"fp8:block={block},pow2={pow2}", settings),
            FP8_CODES,
            Slot("weight_scale_inv", (*ANY_FLOAT, *E8M0_BYTES) if pow2 else (*ANY_FLOAT, "F8_E8M0")),
            input_scale="input_scale" if settings.get("activation_scheme", str) == "static" else None,
        )

    def scheme_of(self, module: Module) -> Scheme:
        """vLLM and transformers have their own names for the scales of a whole tensor, and of a stack."""
        scheme = self._scheme
        for role in ("scale_inv", "scale") if self._tiled else ("scale_inv", "weight_scale"):
            if role in module.tensors:
                scheme = replace(scheme, scales=scheme.scales._replace(role=role))
        if scheme.input_scale and "activation_scale" in module.tensors:
            return replace(scheme, input_scale="activation_scale")
        return scheme
