# pyright: reportMissingImports=false
"""fouroversix: its PyTorch, Triton and CUDA quantizers."""

from typing import Any

import torch

from ..base import needs
from ..machine.hardware import BLACKWELL
from ..machine.library import Availability, Library, import_error
from ..native.form import NativeForm
from ..spec import Quantized, Task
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


def quantize_rotated(x: torch.Tensor, scale_rule: str, round_style: str, transpose: bool) -> dict[str, torch.Tensor]:
    from fouroversix.quantize import get_rht_matrix
    from fouroversix.quantize.pytorch.reference import quantize_to_fp4
    from fouroversix.utils import RoundStyle, ScaleRule

    # Its front end makes the matrix on a GPU, so this is the function that the front end calls.
    codes, scales, amax = quantize_to_fp4(
        x,
        had=get_rht_matrix(device=str(x.device)),
        scale_rule=ScaleRule(scale_rule),
        round_style=RoundStyle(round_style),
        transpose=transpose,
        use_blackwell_scale_layout=False,
    )
    return {"codes": codes, "scales": scales, "amax": amax}


class _FourOverSix(Adapter):
    library = Library(
        "fouroversix",
        "fouroversix",
        "1.0.5",
        "pip install transformers ninja setuptools wheel && "
        "SKIP_CUDA_BUILD=1 FORCE_BUILD=1 pip install --no-build-isolation fouroversix",
        newest="1.0.5",
    )
    backend: str
    offered = (
        _NVFP4_RECIPES,
        "nvfp4:rule=static6|mse,before=none|hadamard,rounding=nearest|stochastic",
        "nvfp4:rule=static6|mse,block=16x1,before=hadamard,rounding=nearest|stochastic",
        "mxfp4:rule=rceil",
    )

    def limits(self, task: Task) -> str | None:
        return needs(task, 16, 16, (torch.bfloat16,)) if task.recipe.transform else needs(task)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        square = recipe["block"] == "16x16"
        by_column = recipe["block"] == "16x1"
        config: dict[str, Any] = {
            "backend": self.backend,
            "dtype": recipe.family,
            "scale_rule": _RULES.get(recipe["rule"], recipe["rule"]),
            "block_scale_2d": square,
        }
        if recipe.transform:
            config |= {"rht": True, "transpose": by_column}
        if recipe.stochastic:
            config["round_style"] = "stochastic"
        form = NativeForm("low", "128x4", repeated_rows=square, oversized=True, transposed=by_column)
        return Call(quantize, config, form)


class FourOverSixTorch(_FourOverSix):
    name = "fouroversix_torch"
    device = "any"
    backend = "pytorch"
    dialects = {
        "nvfp4": _NVFP4_DIALECT
        | {"summation": "torch", "row-summation": "flat", "nan-code": "11", "overflow": "carry"},
        "stochastic": {"overflow": "saturate"},
        "nvfp4 on cuda": {"nan-code": "3"},
        "nvfp4 old-cast": {"scale-overflow": "carry"},
        "mx": _MX_DIALECT | {"exponent-method": "bits(b/Q)", "byte-0-multiplier": "inf", "nan-code": "11"},
        "hadamard": {"placement": "T((x@H)/sqrt(n))"},
        "mx 4-bit": {"overflow": "carry"},
        "mx on cuda": {"exponent-method": "bits(b*(1/Q))", "nan-code": "3"},
    }
    tried_on = "1.0.5, CPU (torch 2.13) and Hopper (torch 2.11)"

    def call(self, task: Task) -> Call:
        call = super().call(task)
        if not task.recipe.transform:
            return call
        arguments = {key: call.arguments[key] for key in ("scale_rule", "transpose")}
        arguments["round_style"] = task.recipe["rounding"]
        return Call(quantize_rotated, arguments, NativeForm("low", transposed=call.form.transposed))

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
    dialects = {
        "nvfp4": _NVFP4_DIALECT
        | {"summation": "runs-of-16-bytes", "fused": "second", "row-summation": "warps", "nan-code": "15"},
        "mx": _MX_DIALECT | {"exponent-method": "bits(b*(1/Q))", "code-scale": "rcp~(byte)", "nan-code": "15"},
        "hadamard": {"placement": "T((x@H)/sqrt(n))"},
        "4-bit on blackwell": {"negative-zero": "kept", "nan-code": "largest"},
    }
    tried_on = "1.0.5, Hopper, and emulated Blackwell"

    def limits(self, task: Task) -> str | None:
        columns = 16 // task.x.element_size()  # Tensor descriptors want 16-byte rows.
        return super().limits(task) or needs(task, columns=columns)


class FourOverSixCuda(_FourOverSix):
    name = "fouroversix_cuda"
    device = "cuda"
    backend = "cuda"
    capability = BLACKWELL
    offered = (_NVFP4_RECIPES,)
    may_use_blackwell = True
    blackwell_only = ("nvfp4",)
    dialects = {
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
