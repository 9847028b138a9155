# pyright: reportMissingImports=false
"""Transformer Engine's FP8 GEMM, on its tensor classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...adapters.transformer_engine import TransformerEngine
from ...errors import parse_flag
from ...machine.hardware import ADA
from ...native.form import NativeForm
from ..kernel import GemmKernel
from .base import LibraryGemm


def fp8_tensor(codes: torch.Tensor, scales: torch.Tensor, block: str) -> Any:
    import transformer_engine.pytorch as te

    if not (codes.is_contiguous() and scales.is_contiguous()):
        raise NotImplementedError("keeps codes and scales without strides")
    element = te.DType.kFloat8E5M2 if codes.dtype == torch.float8_e5m2 else te.DType.kFloat8E4M3
    common: dict[str, Any] = {"shape": codes.shape, "dtype": torch.bfloat16, "fp8_dtype": element, "quantizer": None}
    if block == "tensor":
        return te.Float8Tensor(**common, data=codes.view(torch.uint8), fp8_scale_inv=scales.reshape(1))
    is_square = block == "128x128"
    return te.Float8BlockwiseQTensor(
        **common,
        rowwise_data=codes.view(torch.uint8),
        rowwise_scale_inv=scales[: -(-len(codes) // 128)] if is_square else scales,  # Only its columns are padded.
        columnwise_data=None,
        columnwise_scale_inv=None,
        is_2D_scaled=is_square,
    )


def matmul(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
    a_block: str,
    b_block: str,
    split_accumulator: bool,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    if a_block != "tensor" and torch.cuda.get_device_capability() != (9, 0):
        raise NotImplementedError("needs a Hopper GPU for blocks with any float scale")
    weight, x = fp8_tensor(b, b_scales, b_block), fp8_tensor(a, a_scales, a_block)
    general_gemm(weight, x, out.dtype, out=out, bias=bias, use_split_accumulator=split_accumulator)
    return out


class TransformerEngineGemm(LibraryGemm):
    name = "transformer_engine"
    device = "cuda"
    capability = ADA
    library = TransformerEngine.library
    options = ("split_accumulator",)
    helpers = (fp8_tensor,)
    note = (
        "`general_gemm` on `Float8Tensor` and `Float8BlockwiseQTensor`. `split-accumulator=true` sets "
        "`use_split_accumulator`, which the library always does for blocks."
    )

    def __init__(self, split_accumulator: str = "false") -> None:
        self._split_accumulator = parse_flag(split_accumulator, "split-accumulator")

    def kernels(self) -> Sequence[GemmKernel]:
        transposed = NativeForm(scale_layout="transposed")
        blocks = GemmKernel(matmul, a=transposed, multiple=(8, 8, 16))
        return (
            GemmKernel(
                matmul,
                ("fp8:block=tensor @ fp8:block=tensor", "fp8:block=tensor,element=e5m2 @ fp8:block=tensor"),
                multiple=(1, 8, 16),
                settings=self._settings("tensor", "tensor"),
            ),
            replace(
                blocks,
                products=("fp8:block=1x128 @ fp8:block=128x128",),
                b=NativeForm(scale_layout="padded"),
                settings=self._settings("1x128", "128x128"),
            ),
            replace(
                blocks,
                products=("fp8:block=1x128 @ fp8:block=1x128",),
                b=transposed,
                settings=self._settings("1x128", "1x128"),
            ),
        )

    def _settings(self, a_block: str, b_block: str) -> dict[str, Any]:
        return {"a_block": a_block, "b_block": b_block, "split_accumulator": self._split_accumulator}
