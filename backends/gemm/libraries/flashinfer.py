# pyright: reportMissingImports=false
"""FlashInfer's FP8 GEMMs for Hopper."""

from collections.abc import Sequence

import torch

from ...adapters.flashinfer import Flashinfer
from ...errors import parse_flag
from ...machine.hardware import ADA
from ...native.form import NativeForm
from ..kernel import GemmKernel
from .base import LibraryGemm

_BLOCKS = ("fp8:block=1x128 @ fp8:block=128x128",)


def bmm_fp8(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    import flashinfer

    flashinfer.bmm_fp8(a[None], b.T[None], a_scales, b_scales, out.dtype, out[None], backend="cublas", bias=bias)
    return out


def blockscale_gemm(
    a: torch.Tensor, a_scales: torch.Tensor | None, b: torch.Tensor, b_scales: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """Without scales for `a`, it is the kernel for decoding, which quantizes it."""
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    if torch.cuda.get_device_capability() != (9, 0):
        raise NotImplementedError("needs a Hopper GPU")
    backend = "specialized" if a_scales is None else "deepgemm"
    return fp8_blockscale_gemm_sm90(a, b, a_scales, b_scales, out, backend=backend)


def blockscale_decode(x: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return blockscale_gemm(x, None, b, b_scales, out)


class FlashinferGemm(LibraryGemm):
    name = "flashinfer"
    device = "cuda"
    capability = ADA
    library = Flashinfer.library
    options = ("specialized",)
    helpers = (blockscale_gemm,)
    note = (
        "`bmm_fp8` with its cuBLAS backend, and `fp8_blockscale_gemm_sm90` with its DeepGEMM backend, which runs nvcc "
        "for each new shape. `specialized=true` chooses the backend for up to 24 rows, which quantizes them itself."
    )

    def __init__(self, specialized: str = "false") -> None:
        self._specialized = parse_flag(specialized, "specialized")

    def kernels(self) -> Sequence[GemmKernel]:
        if self._specialized:
            blocks = GemmKernel(blockscale_decode, _BLOCKS, multiple=(1, 64, 128))
        else:
            blocks = GemmKernel(blockscale_gemm, _BLOCKS, a=NativeForm(scale_layout="tma"), multiple=(1, 64, 128))
        return GemmKernel(bmm_fp8, ("fp8:block=tensor @ fp8:block=tensor",), multiple=(1, 8, 16)), blocks
