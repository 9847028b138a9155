# pyright: reportMissingImports=false
"""bitsandbytes: 4-bit codebook weights, and the product of LLM.int8()."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...adapters.bitsandbytes import Bitsandbytes
from ...native.form import NativeForm
from ..kernel import GemmKernel
from .base import LibraryGemm


def matmul_4bit(
    a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, codebook: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    import bitsandbytes
    from bitsandbytes.functional import QuantState

    shape = torch.Size((len(b), a.shape[1]))
    state = QuantState(b_scales.contiguous().flatten(), shape, blocksize=64, quant_type=codebook, dtype=a.dtype)
    return bitsandbytes.matmul_4bit(a, b.reshape(-1, 1), state, bias=bias)


def int8_scaled_mm(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Its scales are the rows' amaxes."""
    import bitsandbytes  # noqa: F401  # It registers the operator.

    return torch.ops.bitsandbytes.int8_scaled_mm.default(a, b, a_scales[:, 0], b_scales[:, 0], bias, torch.bfloat16)


class BitsandbytesGemm(LibraryGemm):
    name = "bitsandbytes"
    device = "any"
    library = Bitsandbytes.library
    note = "`matmul_4bit`, and the operator `int8_scaled_mm`, which `Linear8bitLt` calls where there are no outliers."

    def kernels(self) -> Sequence[GemmKernel]:
        codebook = GemmKernel(matmul_4bit, b=NativeForm("high"), multiple=(1, 1, 64))
        amaxes = NativeForm(amaxes_for_scales=True)
        return (
            replace(
                codebook, products=("bf16 @ codebook:map=nf4", "fp16 @ codebook:map=nf4"), settings={"codebook": "nf4"}
            ),
            replace(codebook, products=("bf16 @ codebook:map=fp4",), settings={"codebook": "fp4"}),
            GemmKernel(int8_scaled_mm, ("int8 @ int8",), a=amaxes, b=amaxes, derives_scales=True),
        )
