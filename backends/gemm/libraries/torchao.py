# pyright: reportMissingImports=false
"""torchao's linear layers for inference: weights in its tensor classes, as `quantize_` leaves them in a model."""

from collections.abc import Sequence

import torch

from ...adapters.torchao_inference import TorchaoInference
from ..kernel import GemmKernel
from .base import LibraryGemm


def linear_int8(
    x: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, dynamic: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    from torchao.quantization import Int8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs

    of_x = QuantizeTensorToInt8Kwargs(PerRow()) if dynamic else None
    weight = Int8Tensor(b, b_scales, [1, b.shape[1]], x.dtype, act_quant_kwargs=of_x)
    return torch.nn.functional.linear(x, weight, bias)


def linear_fp8(
    x: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, dynamic: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.common import KernelPreference
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    if dynamic and x.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        raise NotImplementedError("needs a GPU with FP8 tensor cores")
    preference = KernelPreference.TORCH
    of_x = QuantizeTensorToFloat8Kwargs(granularity=PerRow(), kernel_preference=preference) if dynamic else None
    config = Float8MMConfig(use_fast_accum=True)  # That is what `quantize_` chooses.
    weight = Float8Tensor(b, b_scales, [1, b.shape[1]], config, of_x, preference, x.dtype)
    return torch.nn.functional.linear(x, weight, bias)


class TorchaoGemm(LibraryGemm):
    name = "torchao"
    device = "any"
    library = TorchaoInference.library
    note = (
        "`F.linear` on `Int8Tensor` and `Float8Tensor`, weight-only and with activations that the layer quantizes. "
        "`Float8Tensor` runs its torch code, not the MSLK kernel that it prefers where that is installed."
    )

    def kernels(self) -> Sequence[GemmKernel]:
        return (
            GemmKernel(linear_int8, ("bf16 @ int8",), settings={"dynamic": False}),
            GemmKernel(linear_fp8, ("bf16 @ fp8:block=row",), settings={"dynamic": False}),
            GemmKernel(linear_int8, ("int8:rule=centered @ int8",), settings={"dynamic": True}),
            GemmKernel(
                linear_fp8, ("fp8:block=row @ fp8:block=row",), multiple=(1, 16, 16), settings={"dynamic": True}
            ),
        )
