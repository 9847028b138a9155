# pyright: reportMissingImports=false
"""fouroversix: its PyTorch, Triton and CUDA quantizers."""

from typing import Any

import torch

from ..machine.hardware import BLACKWELL
from ..machine.library import Library, import_error
from ..native.form import NativeForm
from ..protocol import Availability, Quantized, Task
from ..spec.recipes import Recipe
from .base import HALF, Adapter, Call, needs

_RULES = {"static6": "static_6", "static4": "static_4", "absmax": "abs_max", "rceil": "static_6"}


def quantize(x: torch.Tensor, **config: Any) -> dict[str, torch.Tensor]:
    import fouroversix

    entry_point = getattr(fouroversix, "quantize_to_fp4", None) or vars(fouroversix)["quantize"]  # renamed in 1.1
    out = entry_point(x, fouroversix.QuantizationConfig(**config))
    return {"codes": out.values, "scales": out.scale_factors, "amax": out.amax}


class _FourOverSix(Adapter):
    library = Library(
        "fouroversix",
        "fouroversix",
        "1.0.5",
        "pip install transformers ninja setuptools wheel && "
        "SKIP_CUDA_BUILD=1 FORCE_BUILD=1 pip install --no-build-isolation fouroversix",
    )
    backend: str

    def offers(self, recipe: Recipe) -> bool:
        if recipe.family == "nvfp4":
            return recipe["bound"] == ("256" if recipe.four_over_six else "448")
        return recipe.family == "mxfp4" and recipe["rule"] == "rceil"

    def limits(self, task: Task) -> str | None:
        return needs(task)

    def call(self, task: Task) -> Call:
        recipe, square = task.recipe, task.grid.block_rows > 1
        config = {
            "backend": self.backend,
            "dtype": recipe.family,
            "scale_rule": _RULES.get(recipe["rule"], recipe["rule"]),
            "block_scale_2d": square,
        }
        return Call(quantize, config, NativeForm("low", "128x4", repeated_rows=square, oversized=True))


class FourOverSixTorch(_FourOverSix):
    name, device, backend = "fouroversix_torch", "any", "pytorch"

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        import fouroversix

        call = self.call(task)
        native = call.form.write(quantized, task)
        # The constructor of its tensors changes between releases, so the library makes one and we fill it.
        entry_point = getattr(fouroversix, "quantize_to_fp4", None) or vars(fouroversix)["quantize"]
        ones = torch.ones(task.matrix.shape, device=task.x.device)
        tensor: Any = entry_point(ones, fouroversix.QuantizationConfig(**call.arguments))
        rows, width = native["codes"].shape
        tensor.values = torch.zeros_like(tensor.values)
        tensor.values[:rows, :width] = native["codes"]
        tensor.scale_factors = native["scales"].view(tensor.scale_factors.dtype)
        tensor.amax = native.get("amax")
        backend = fouroversix.QuantizeBackend.pytorch
        values = fouroversix.dequantize(tensor, torch.float32, backend=backend, intermediate_dtype=torch.float32)
        return values.reshape(task.x.shape)


class FourOverSixTriton(_FourOverSix):
    name, device, backend = "fouroversix_triton", "cuda", "triton"

    def limits(self, task: Task) -> str | None:
        return needs(task, columns=16 // task.x.element_size())  # Tensor descriptors want 16-byte rows.


class FourOverSixCuda(_FourOverSix):
    name, device, backend = "fouroversix_cuda", "cuda", "cuda"
    capability = BLACKWELL

    def availability(self) -> Availability:
        found = super().availability()
        if found.reason is None and (error := import_error("fouroversix._C")):
            install = "pip install --force-reinstall --no-cache-dir --no-deps --no-build-isolation fouroversix"
            return Availability(found.version, f"fouroversix was built without its CUDA extension: {error}", install)
        return found

    def offers(self, recipe: Recipe) -> bool:
        return super().offers(recipe) and recipe.family == "nvfp4"

    def limits(self, task: Task) -> str | None:
        return needs(task, columns=64, dtypes=HALF)
