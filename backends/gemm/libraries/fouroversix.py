# pyright: reportMissingImports=false
"""fouroversix: the product of two of its FP4 tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from ...adapters.fouroversix import FourOverSixTorch
from ...native.form import NativeForm
from ..kernel import GemmKernel
from .base import LibraryGemm


def fp4_tensor(codes: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor | None) -> Any:
    """NVFP4 with a tensor's scale, which it holds as an amax, and otherwise MXFP4."""
    from fouroversix import DataType, QuantizedTensor, ScaleRule

    shape = (len(codes), 2 * codes.shape[1])
    if tensor_scale is None:
        no_amax: Any = None
        scales = scales.view(torch.float8_e8m0fnu)
        return QuantizedTensor(codes, scales, no_amax, DataType.mxfp4, shape, ScaleRule.static_6)
    amax = tensor_scale * (6 * 448)
    return QuantizedTensor(codes, scales.view(torch.float8_e4m3fn), amax, DataType.nvfp4, shape, ScaleRule.static_6)


def fp4_matmul(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    a_tensor_scale: torch.Tensor | None = None,
    b_tensor_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    import fouroversix

    x, weight = fp4_tensor(a, a_scales, a_tensor_scale), fp4_tensor(b, b_scales, b_tensor_scale)
    return fouroversix.fp4_matmul(x, weight, backend=fouroversix.MatmulBackend.pytorch)


class FourOverSixGemm(LibraryGemm):
    name = "fouroversix"
    device = "any"
    library = FourOverSixTorch.library
    helpers = (fp4_tensor,)
    note = (
        "`fp4_matmul` with its PyTorch backend. That says nothing of its Triton kernel, or of its CUTLASS kernels, "
        "which need Blackwell's tensor cores."
    )

    def kernels(self) -> Sequence[GemmKernel]:
        form = NativeForm("low", "128x4")
        return (
            GemmKernel(fp4_matmul, ("nvfp4 @ nvfp4",), a=form, b=form, derives_scales=True),
            GemmKernel(fp4_matmul, ("mxfp4 @ mxfp4",), a=form, b=form),
        )
