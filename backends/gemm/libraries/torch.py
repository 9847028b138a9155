"""PyTorch's own quantized GEMMs: FP8, int8, and int4 weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...errors import parse_flag
from ...machine.library import Library
from ...native.form import NativeForm
from ..kernel import GemmKernel
from .base import LibraryGemm

_WHOLE_ROWS = (
    "fp8:block=tensor @ fp8:block=tensor",
    "fp8:block=tensor,element=e5m2 @ fp8:block=tensor",
    "fp8:block=row @ fp8:block=row",
)
_INT4 = ("bf16 @ int4:block=1x128", "bf16 @ int4:rule=minmax,block=1x128")


def require_hopper() -> None:
    if torch.cuda.get_device_capability() != (9, 0):
        raise NotImplementedError("needs a Hopper GPU")


def scaled_mm(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    fast_accum: bool,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    if a.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        raise NotImplementedError("needs a GPU with FP8 tensor cores")
    return torch._scaled_mm(a, b.T, a_scales, b_scales.T, bias, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


def scaled_mm_blocks(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, square: bool
) -> torch.Tensor:
    """Scales of 1x128 blocks come transposed."""
    require_hopper()
    return torch._scaled_mm(a, b.T, a_scales.T, b_scales.T if square else b_scales, out_dtype=torch.bfloat16)


def scaled_grouped_mm(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    offsets: torch.Tensor,
    fast_accum: bool,
) -> torch.Tensor:
    require_hopper()
    return torch._scaled_grouped_mm(
        a, b.mT, a_scales[:, 0], b_scales[..., 0], offsets[1:], out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def int_mm(a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor) -> torch.Tensor:
    if a.is_cuda and len(a) <= 16:
        raise NotImplementedError("needs more than 16 rows on a GPU")
    return (torch._int_mm(a, b.T).float() * a_scales * b_scales.T).bfloat16()


def int4pack_mm(
    a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, b_zero_points: torch.Tensor | None = None
) -> torch.Tensor:
    """It reads a weight as `(code - 8) * scale + offset`."""
    scales = b_scales.to(a.dtype)
    offsets = torch.zeros_like(scales) if b_zero_points is None else (8 - b_zero_points.to(a.dtype)) * scales
    pairs = torch.stack((scales.T, offsets.T), dim=-1).contiguous()
    if a.is_cuda:
        return torch._weight_int4pack_mm(a, torch._convert_weight_to_int4pack(b.contiguous(), 8), 128, pairs)
    packed = torch._convert_weight_to_int4pack_for_cpu(b.int().contiguous(), 1)
    return torch._weight_int4pack_mm_for_cpu(a, packed, 128, pairs)


class TorchGemm(LibraryGemm):
    name = "torch"
    device = "any"
    library = Library("torch", "torch", "2.11", "pip install torch", newest="2.13.0")
    options = ("fast_accum",)
    helpers = (require_hopper,)
    note = (
        "`_scaled_mm`, `_scaled_grouped_mm`, `_int_mm` with the scales applied in float32, and `_weight_int4pack_mm` "
        "or its twin for the CPU, which take a zero point as an offset in bf16. `fast-accum=true` sets "
        "`use_fast_accum` for tensor and row scales."
    )

    def __init__(self, fast_accum: str = "false") -> None:
        self._fast_accum = parse_flag(fast_accum, "fast-accum")

    def kernels(self) -> Sequence[GemmKernel]:
        settings = {"fast_accum": self._fast_accum}
        fp8 = GemmKernel(scaled_mm, _WHOLE_ROWS, device="cpu", settings=settings)
        int8 = GemmKernel(int_mm, ("int8 @ int8",), device="cpu")
        int4 = GemmKernel(int4pack_mm, _INT4, b=NativeForm(unsigned=True), multiple=(1, 16, 128), device="cpu")
        transposed = NativeForm(scale_layout="transposed")
        blocks = GemmKernel(scaled_mm_blocks, a=transposed, multiple=(4, 16, 16), device="cuda")
        return (
            fp8,
            int8,
            int4,
            replace(fp8, multiple=(1, 16, 16), device="cuda"),
            replace(blocks, products=("fp8:block=1x128 @ fp8:block=128x128",), settings={"square": True}),
            replace(blocks, products=("fp8:block=1x128 @ fp8:block=1x128",), b=transposed, settings={"square": False}),
            GemmKernel(
                scaled_grouped_mm,
                ("fp8:block=row,experts=offsets @ fp8:block=row",),
                multiple=(1, 16, 16),
                device="cuda",
                settings=settings,
            ),
            replace(int8, multiple=(1, 8, 8), device="cuda"),
            replace(int4, b=NativeForm("high", unsigned=True), multiple=(1, 8, 128), device="cuda"),
        )
