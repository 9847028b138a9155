# pyright: reportMissingImports=false
"""fouroversix: its PyTorch, Triton and CUDA quantizers."""

from typing import Any, ClassVar

import torch

from ..base import needs
from ..machine.hardware import BLACKWELL
from ..machine.library import Availability, Library, import_error
from ..native.form import NativeForm
from ..reference.libraries import DialectTable
from ..spec.quantized import Quantized
from ..spec.recipes import Recipe
from ..spec.task import Task
from .base import HALF, Adapter, Call

_RULES = {"static6": "static_6", "static4": "static_4", "absmax": "abs_max", "rceil": "static_6"}
_NVFP4_RECIPES = "nvfp4:rule=static6|static4|mse|mae|absmax,block=1x16|16x16"

_NVFP4_DIALECT = {
    "tensor-guard": "nonzero",
    "negative-zero": "dropped-if-exact",
    "reconstruction": "((q*s)*A)/N",
    "non-finite": "arithmetic",
}
_MX_DIALECT = {"scale-floor": "2^-126-if-b>0", "negative-zero": "dropped-if-exact"}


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
    offered = (_NVFP4_RECIPES, "mxfp4:rule=rceil")

    def limits(self, task: Task) -> str | None:
        return needs(task)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        square = task.grid.block_rows > 1
        config = {
            "backend": self.backend,
            "dtype": recipe.family,
            "scale_rule": _RULES.get(recipe["rule"], recipe["rule"]),
            "block_scale_2d": square,
        }
        return Call(quantize, config, NativeForm("low", "128x4", repeated_rows=square, oversized=True))


class FourOverSixTorch(_FourOverSix):
    name = "fouroversix_torch"
    device = "any"
    backend = "pytorch"
    dialects: ClassVar[DialectTable] = {
        "nvfp4": _NVFP4_DIALECT
        | {"summation": "torch", "row-summation": "flat", "nan-code": "11", "overflow": "carry"},
        "nvfp4 on cuda": {"nan-code": "3"},
        "nvfp4 old-cast": {"scale-overflow": "carry"},
        "mx": _MX_DIALECT | {"exponent-method": "bits(b/Q)", "byte-0-multiplier": "inf", "nan-code": "11"},
        "mx 4-bit": {"overflow": "carry"},
        "mx on cuda": {"exponent-method": "bits(b*(1/Q))", "nan-code": "3"},
    }
    tried_on = "1.0.5, CPU (torch 2.13) and Hopper (torch 2.11)"

    def decodes(self, recipe: Recipe) -> bool:
        return True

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
    name = "fouroversix_triton"
    device = "cuda"
    backend = "triton"
    may_use_blackwell = True
    dialects: ClassVar[DialectTable] = {
        "nvfp4": _NVFP4_DIALECT
        | {"summation": "runs-of-16-bytes", "fused": "second", "row-summation": "warps", "nan-code": "15"},
        "mx": _MX_DIALECT | {"exponent-method": "bits(b*(1/Q))", "code-scale": "rcp~(byte)", "nan-code": "15"},
        "4-bit on blackwell": {"negative-zero": "kept", "nan-code": "largest"},
    }
    tried_on = "1.0.5, Hopper, and emulated Blackwell"

    def limits(self, task: Task) -> str | None:
        return needs(task, columns=16 // task.x.element_size())  # Tensor descriptors want 16-byte rows.


class FourOverSixCuda(_FourOverSix):
    name = "fouroversix_cuda"
    device = "cuda"
    backend = "cuda"
    capability = BLACKWELL
    offered = (_NVFP4_RECIPES,)
    may_use_blackwell = True
    blackwell_only = ("nvfp4",)
    dialects: ClassVar[DialectTable] = {
        "nvfp4": {
            "block-amax": "skips-nan",
            "tensor-guard": "capped-multiplier",
            "zero-scale-codes": "saturated",
            "reconstruction": "((q*s)*A)/N",
            "summation": "sequential",
            "fused": "first",
            "row-summation": "halves",
            "non-finite": "arithmetic",
        },
    }
    tried_on = "1.0.5, Hopper"

    def availability(self) -> Availability:
        found = super().availability()
        if found.reason is None and (error := import_error("fouroversix._C")):
            install = "pip install --force-reinstall --no-cache-dir --no-deps --no-build-isolation fouroversix"
            return Availability(found.version, f"fouroversix was built without its CUDA extension: {error}", install)
        return found

    def limits(self, task: Task) -> str | None:
        return needs(task, columns=64, dtypes=HALF)
