# pyright: reportMissingImports=false
"""Transformer Engine's kernels. NVFP4 and MXFP8 need Blackwell, or its emulation."""

from typing import Any

import torch

from ..base import needs
from ..errors import parse_flag
from ..machine.hardware import ADA, BLACKWELL, HOPPER, missing_gpu
from ..machine.library import Library
from ..native.form import NativeForm
from ..spec import Quantized, Recipe, Task
from .base import Adapter, Call

_ELEMENTS = {"e4m3": "kFloat8E4M3", "e5m2": "kFloat8E5M2"}

NVFP4_DIALECT = {
    "scale-order": "b*(G*(1/Q))",
    "zero-scale-codes": "saturated",
    "reconstruction": "((q*s)*A)/N",
    "summation": "sequential",
    "row-summation": "halves",
    "non-finite": "arithmetic",
}


def quantize_nvfp4(x: torch.Tensor, **options: Any) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    out: Any = te.NVFP4Quantizer(columnwise=False, **options).quantize(x)
    return {"codes": out._rowwise_data, "scales": out._rowwise_scale_inv, "amax": out._amax_rowwise}


def quantize_nvfp4_columns(x: torch.Tensor, **options: Any) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    out: Any = te.NVFP4Quantizer(rowwise=True, columnwise=True, **options).quantize(x)
    return {"codes": out._columnwise_data, "scales": out._columnwise_scale_inv, "amax": out._amax_columnwise}


def quantize_mxfp8_columns(x: torch.Tensor, element: str) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    out: Any = te.MXFP8Quantizer(te.DType[element], rowwise=False, columnwise=True).quantize(x)
    return {"codes": out._columnwise_data, "scales": out._columnwise_scale_inv}


def quantize_delayed(x: torch.Tensor, scales: torch.Tensor, element: str) -> dict[str, torch.Tensor]:
    import transformer_engine.pytorch as te

    encode = scales.reciprocal().reshape(1)
    out: Any = te.Float8Quantizer(encode, torch.zeros_like(encode), te.DType[element], columnwise=False).quantize(x)
    return {"codes": out._data, "scales": out._scale_inv}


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
    width = x.shape[1]
    codes = []
    scales = []
    for part in x.split(list(tokens)):
        out: Any = quantizer.quantize(part) if len(part) else None  # An empty expert has nothing to quantize.
        codes.append(x.new_empty((width, 0), dtype=torch.uint8) if out is None else out._columnwise_data)
        scales.append(
            x.new_empty((0, width), dtype=torch.float32) if out is None else out._columnwise_scale_inv[:, :width]
        )
    return {"codes": codes, "scales": scales}


def nvfp4_options(recipe: Recipe) -> dict[str, Any]:
    """The arguments that Transformer Engine's NVFP4 kernel and its reference have in common."""
    options: dict[str, Any] = {"nvfp4_e4m3_max": recipe.bound}
    if recipe["scale"] == "row":
        options["row_scaled_nvfp4"] = True
    if recipe.four_over_six:
        options |= {"nvfp4_use_4over6": True, "nvfp4_4over6_err_mode": recipe["rule"].upper()}
    return options


class TransformerEngine(Adapter):
    name = "transformer_engine"
    device = "cuda"
    capability = ADA
    library = Library(
        "transformer-engine",
        "transformer_engine.pytorch",
        "2.21",
        "pip install ninja pybind11 setuptools wheel && pip install --no-build-isolation 'transformer-engine[pytorch]'"
        "  # It needs CUDA's headers, and a newer cuBLAS than torch's: see docs/installing.md",
        newest="2.21.0",
    )
    offered = (
        "nvfp4:block=1x16|16x16|16x1",
        "nvfp4:scale=row",
        "nvfp4:block=16x1,before=hadamard,rounding=nearest|stochastic",
        "nvfp4:rounding=stochastic",
        "nvfp4:rule=mse|mae,block=1x16|16x16,bound=448|256",
        "mxfp8:rule=rceil,element=e4m3|e5m2,block=1x32|32x1",
        "fp8:block=tensor,element=e4m3|e5m2,scale=given",
        "fp8:block=1x128|128x128|128x1|tensor,pow2=false|true,element=e4m3|e5m2",
        "fp8-experts:pow2=false|true",
    )
    may_use_blackwell = True
    never_run = ("hadamard", "stochastic")
    blackwell_only = ("nvfp4", "mxfp8")  # On Hopper the MXFP8 quantizer returns unwritten memory and no error.
    dialects = {
        "nvfp4": NVFP4_DIALECT,
        "nvfp4 four-over-six": {"scale-order": "(b/Q)*G"},
        "hadamard": {"placement": "T((x@H)/sqrt(n))"},
        "mx": {
            "exponent-method": "bits(b*(1/Q))",
            "block-amax": "skips-nan",
            "negative-zero": "dropped-from-fp16-input",
        },
        "fp8": {"block-amax": "skips-nan"},
        "fp8 tensor": {"largest-multiplier": "fp32-max"},
    }
    options = ("fast_math",)
    variables = ("NVTE_",)
    tried_on = "2.21.0, Hopper"
    note = (
        "For `fp8-experts`, its column-wise kernel gets each expert's rows, FP8 input decoded. Its four-over-six "
        "kernel [does not compile under NVRTC 13.0](emulation.md#transformer-engine), which is its own fault. "
        "`scale=given` is its delayed scaling. `fast-math=true` sets `NVTE_USE_FAST_MATH` for each call; the dialect "
        "and the shipped known differences are for its default. Its Hadamard and stochastic kernels cannot be "
        "emulated: the source of the first is not published, and the second use `cvt.rs`."
    )

    def __init__(self, fast_math: str | None = None) -> None:
        if fast_math is not None:
            self.switches = {"NVTE_USE_FAST_MATH": str(int(parse_flag(fast_math, "fast-math")))}

    def cannot_run(self, recipe: Recipe) -> str | None:
        if recipe.scheme != "fp8" or recipe.per_tensor:
            return super().cannot_run(recipe)
        if not recipe.pow2 and missing_gpu(BLACKWELL) is None:
            return "needs power-of-two scales for FP8 blocks on Blackwell"
        return missing_gpu(HOPPER)

    def limits(self, task: Task) -> str | None:
        recipe = task.recipe
        if recipe.scheme != "fp8":
            dtypes = (torch.bfloat16,) if recipe.transform else ()
            return needs(task, rows=max(recipe.block), columns=max(recipe.block), dtypes=dtypes)
        if task.grid.columns == 0:
            return "does not take a tensor of zero width: it ends the process with SIGFPE"
        if recipe.per_tensor:
            return needs(task)
        return needs(task, empty=task.tokens is not None)

    def operands(self, task: Task) -> dict[str, torch.Tensor]:
        # There is no fused kernel here. The column-wise one gets each expert's rows, FP8 input already decoded.
        return {"x": task.inputs} if task.tokens is not None else super().operands(task)

    def call(self, task: Task) -> Call:
        recipe = task.recipe
        square = task.recipe["block"] == "16x16"
        if recipe.family == "nvfp4":
            options = nvfp4_options(recipe) | {"with_2d_quantization": square}
            if recipe.transform:
                options |= {"with_rht": True, "with_post_rht_amax": True}
            if recipe.stochastic:
                options["stochastic_rounding"] = True
            if recipe["block"] == "16x1":
                return Call(quantize_nvfp4_columns, options, NativeForm("low", "padded", transposed=True))
            return Call(quantize_nvfp4, options, NativeForm("low", "padded", repeated_rows=square))
        if recipe.family == "fp8-experts":
            return Call(quantize_experts, {"tokens": task.tokens, "pow2": recipe.pow2})
        options = {"element": _ELEMENTS[recipe["element"]]}
        if recipe["block"] == "32x1":
            return Call(quantize_mxfp8_columns, options, NativeForm(oversized=True))
        if recipe.given:
            return Call(quantize_delayed, options)
        if recipe.family == "mxfp8":
            return Call(quantize_mxfp8, options, NativeForm(scale_layout="padded"))
        if recipe.per_tensor:
            return Call(quantize_per_tensor, options | {"pow2": recipe.pow2})
        block = recipe["block"]
        layout = "transposed" if block == "1x128" else "linear"
        form = NativeForm(scale_layout=layout, transposed_codes=block == "128x1", oversized=True)
        return Call(quantize_blockwise, options | {"pow2": recipe.pow2, "block": block}, form)

    def decodes(self, recipe: Recipe) -> bool:
        return recipe.family != "fp8-experts" and recipe.is_one_tensor and recipe["block"] not in ("16x1", "32x1")

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        import transformer_engine.pytorch as te

        recipe = task.recipe
        call = self.call(task)
        native = call.form.write(quantized, task)
        codes = native["codes"]
        scales = native["scales"]
        common: dict[str, Any] = {"shape": task.matrix.shape, "dtype": torch.float32, "quantizer": None}
        unused, used = ("rowwise", "columnwise") if call.form.transposed_codes else ("columnwise", "rowwise")
        stored: dict[str, Any] = {f"{used}_data": codes, f"{used}_scale_inv": scales}
        stored |= {f"{unused}_data": None, f"{unused}_scale_inv": None}
        if recipe.family == "nvfp4":
            tensor = te.NVFP4Tensor(
                **common,
                **stored,
                amax_rowwise=native["amax"].reshape(1),
                amax_columnwise=None,
                fp4_dtype=te.DType.kFloat4E2M1,
                with_gemm_swizzled_scales=False,
                nvfp4_use_4over6=recipe.four_over_six,
                nvfp4_e4m3_max=recipe.bound,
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
