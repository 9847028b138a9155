# pyright: reportMissingImports=false, reportMissingModuleSource=false
"""MLX's product with quantized weights, on its CPU device."""

from collections.abc import Sequence
from typing import Any

import torch

from ...adapters.mlx import Mlx
from ...native.form import NativeForm
from ..kernel import GemmKernel
from .base import LibraryGemm


def quantized_matmul(a: torch.Tensor, b: torch.Tensor, *by_group: torch.Tensor, **options: Any) -> torch.Tensor:
    """Tensors cross as bytes, because NumPy has no bf16."""
    import mlx.core as mx
    import numpy as np

    def array(tensor: torch.Tensor, dtype: str | None = None) -> Any:
        data = tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return mx.array(data).view(getattr(mx, dtype or str(tensor.dtype).removeprefix("torch.")))

    with mx.stream(mx.cpu):
        out = mx.quantized_matmul(array(a), array(b, "uint32"), *map(array, by_group), **options)
        return torch.from_numpy(np.array(out.view(mx.uint8))).view(a.dtype)


def matmul_floats(a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, mode: str) -> torch.Tensor:
    return quantized_matmul(a, b, b_scales, mode=mode)


def matmul_affine(
    a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, bits: int, b_zero_points: torch.Tensor | None = None
) -> torch.Tensor:
    """It reads a weight as `code * scale + offset`, with an unsigned code."""
    scales = b_scales.to(a.dtype)
    offsets = -scales * (2 ** (bits - 1) if b_zero_points is None else b_zero_points)
    return quantized_matmul(a, b, scales, offsets, group_size=128, bits=bits)


class MlxGemm(LibraryGemm):
    name = "mlx"
    device = "cpu"
    library = Mlx.library
    helpers = (quantized_matmul,)
    note = "`quantized_matmul`. Its affine mode takes a zero point as an offset in the activations' dtype."

    def kernels(self) -> Sequence[GemmKernel]:
        nibbles = NativeForm("low")
        return (
            GemmKernel(matmul_floats, ("bf16 @ mxfp4",), b=nibbles, settings={"mode": "mxfp4"}),
            GemmKernel(matmul_floats, ("bf16 @ nvfp4:scale=none",), b=nibbles, settings={"mode": "nvfp4"}),
            GemmKernel(matmul_floats, ("bf16 @ mxfp8",), settings={"mode": "mxfp8"}),
            GemmKernel(
                matmul_affine,
                ("bf16 @ int4:block=1x128", "bf16 @ int4:rule=minmax,block=1x128"),
                b=NativeForm("low", unsigned=True),
                multiple=(1, 1, 128),
                settings={"bits": 4},
            ),
            GemmKernel(
                matmul_affine,
                ("bf16 @ int8:block=1x128",),
                b=NativeForm(unsigned=True),
                multiple=(1, 1, 128),
                settings={"bits": 8},
            ),
        )
