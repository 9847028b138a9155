# pyright: reportMissingImports=false
"""Transformer Engine's kernels. NVFP4 and MXFP8 need Blackwell, or its emulation."""

from typing import Any

import torch

from ..machine.hardware import ADA, BLACKWELL, HOPPER, missing_gpu
from ..machine.library import Library
from ..native.form import NativeForm
from ..protocol import Quantized, Task
from ..spec.recipes import Recipe
from .base import Adapter, Call, needs

_ELEMENTS = {"e4m3": "kFloat8E4M3", "e5m2": "kFloat8E5M2"}


def quantize_nvfp4(x: torch.Tensor, **options: Any) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    out: Any = te.NVFP4Quantizer(columnwise=False, **options).quantize(x)
    return {"codes": out._rowwise_data, "scales": out._rowwise_scale_inv, "amax": out._amax_rowwise}


def quantize_mxfp8(x: torch.Tensor, element: str) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    out: Any = te.MXFP8Quantizer(te.DType[element], columnwise=False).quantize(x)
    return {"codes": out._rowwise_data, "scales": out._rowwise_scale_inv}


def quantize_per_tensor(x: torch.Tensor, element: str, pow2: bool) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    quantizer = te.Float8CurrentScalingQuantizer(te.DType[element], x.device, columnwise=False, force_pow_2_scales=pow2)
    out: Any = quantizer.quantize(x)
    return {"codes": out._data, "scales": out._scale_inv}


def quantize_blockwise(x: torch.Tensor, element: str, pow2: bool, block: str) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    columnwise = block == "128x1"
    out: Any = te.Float8BlockQuantizer(
        te.DType[element],
        rowwise=not columnwise,
        columnwise=columnwise,
        force_pow_2_scales=pow2,
        block_scaling_dim=2 if block == "128x128" else 1,
    ).quantize(x)
    if columnwise:
        return {"codes": out._columnwise_data, "scales": out._columnwise_scale_inv}
    return {"codes": out._rowwise_data, "scales": out._rowwise_scale_inv}


def quantize_experts(x: torch.Tensor, tokens: tuple[int, ...], pow2: bool) -> dict[str, list[torch.Tensor]]:
    import transformer_engine.pytorch as te

    quantizer = te.Float8BlockQuantizer(
        te.DType.kFloat8E4M3, rowwise=False, columnwise=True, force_pow_2_scales=pow2, block_scaling_dim=1
    )
    width, codes, scales = x.shape[1], [], []
    for part in x.split(list(tokens)):
        out: Any = quantizer.quantize(part) if len(part) else None  # An empty expert has nothing to quantize.
        codes.append(x.new_empty((width, 0), dtype=torch.uint8) if out is None else out._columnwise_data)
        scales.append(
            x.new_empty((0, width), dtype=torch.float32) if out is None else out._columnwise_scale_inv[:, :width]
        )
    return {"codes": codes, "scales": scales}


def offers_nvfp4(recipe: Recipe) -> bool:
    return recipe.family == "nvfp4" and recipe["rule"] in ("static6", "mse", "mae")


def nvfp4_options(recipe: Recipe) -> dict[str, Any]:
    """The arguments that Transformer Engine's NVFP4 kernel and its reference have in common."""
    options: dict[str, Any] = {"nvfp4_e4m3_max": int(recipe["bound"])}
    if recipe.four_over_six:
        options |= {"nvfp4_use_4over6": True, "nvfp4_4over6_err_mode": recipe["rule"].upper()}
    return options


class TransformerEngine(Adapter):
    name, device, capability = "transformer_engine", "cuda", ADA
    library = Library(
        "transformer-engine",
        "transformer_engine.pytorch",
        "2.21",
        "pip install ninja pybind11 setuptools wheel && pip install --no-build-isolation 'transformer-engine[pytorch]'"
        "  # It needs CUDA's headers, and a newer cuBLAS than torch's: see docs/installing.md",
    )

    def offers(self, recipe: Recipe) -> bool:
        if recipe.family == "nvfp4":
            return offers_nvfp4(recipe) and (recipe.four_over_six or recipe["bound"] == "448")
        return recipe.scheme == "fp8" or (recipe.family == "mxfp8" and recipe["rule"] == "rceil")

    def limits(self, task: Task) -> str | None:
        recipe = task.recipe
        if recipe.scheme != "fp8":
            # On Hopper the MXFP8 quantizer returns unwritten memory and no error, so this gate is all there is.
            return missing_gpu(BLACKWELL) or needs(task, rows=recipe.block[1], columns=recipe.block[1])
        if task.grid.columns == 0:
            return "does not take a tensor of zero width: it ends the process with SIGFPE"
        if recipe.per_tensor:
            return needs(task)
        if not recipe.pow2 and missing_gpu(BLACKWELL) is None:
            return "needs power-of-two scales for FP8 blocks on Blackwell"
        return missing_gpu(HOPPER) or needs(task, empty=task.tokens is not None)

    def operands(self, task: Task) -> dict[str, torch.Tensor]:
        # There is no fused kernel here. The column-wise one gets each expert's rows, FP8 input already decoded.
        return {"x": task.values if task.tokens is not None else task.matrix}

    def call(self, task: Task) -> Call:
        recipe, square = task.recipe, task.recipe["block"] == "16x16"
        if recipe.family == "nvfp4":
            options = nvfp4_options(recipe) | {"with_2d_quantization": square}
            return Call(quantize_nvfp4, options, NativeForm("low", "padded", repeated_rows=square))
        if recipe.family == "fp8-experts":
            return Call(quantize_experts, {"tokens": task.tokens, "pow2": recipe.pow2}, NativeForm())
        options = {"element": _ELEMENTS[recipe["element"]]}
        if recipe.family == "mxfp8":
            return Call(quantize_mxfp8, options, NativeForm(scales="padded"))
        if recipe.per_tensor:
            return Call(quantize_per_tensor, options | {"pow2": recipe.pow2}, NativeForm())
        block = recipe["block"]
        layout = "transposed" if block == "1x128" else "linear"
        form = NativeForm(scales=layout, transposed_codes=block == "128x1", oversized=True)
        return Call(quantize_blockwise, options | {"pow2": recipe.pow2, "block": block}, form)

    def decodes(self, recipe: Recipe) -> bool:
        return recipe.family != "fp8-experts"

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        import transformer_engine.pytorch as te

        recipe, call = task.recipe, self.call(task)
        native = call.form.write(quantized, task)
        codes, scales = native["codes"], native["scales"]
        common: dict[str, Any] = {"shape": task.matrix.shape, "dtype": torch.float32, "quantizer": None}
        unused, used = ("rowwise", "columnwise") if call.form.transposed_codes else ("columnwise", "rowwise")
        stored = {
            f"{used}_data": codes,
            f"{used}_scale_inv": scales,
            f"{unused}_data": None,
            f"{unused}_scale_inv": None,
        }
        if recipe.family == "nvfp4":
            tensor = te.NVFP4Tensor(
                **common,
                **stored,
                amax_rowwise=native["amax"].reshape(1),
                amax_columnwise=None,
                fp4_dtype=te.DType.kFloat4E2M1,
                with_gemm_swizzled_scales=False,
                nvfp4_use_4over6=recipe.four_over_six,
                nvfp4_e4m3_max=int(recipe["bound"]),
            )
            return tensor.dequantize().reshape(task.x.shape)
        common["fp8_dtype"] = te.DType[call.arguments["element"]]
        if recipe.family == "mxfp8":
            tensor = te.MXFP8Tensor(**common, **stored, with_gemm_swizzled_scales=False)
        elif recipe.per_tensor:
            tensor = te.Float8Tensor(**common, data=codes, fp8_scale_inv=scales.reshape(1))
        else:
            tensor = te.Float8BlockwiseQTensor(**common, **stored, is_2D_scaled=recipe["block"] == "128x128")
        return tensor.dequantize().reshape(task.x.shape)
