"""vLLM's GEMMs: CUTLASS for FP8 and int8, and Marlin and Machete for quantized weights."""

from collections.abc import Sequence
from dataclasses import replace

from ...adapters.vllm import Vllm
from ...adapters.vllm_operators import operators
from ...errors import parse_flag
from ...machine.hardware import ADA, HOPPER
from ...native.form import NativeForm
from ..kernel import GemmKernel
from . import vllm_kernels as calls
from .base import LibraryGemm

_INT4 = ("bf16 @ int4:block=1x128", "fp16 @ int4:block=1x128")
_INT4_WITH_ZERO_POINTS = ("bf16 @ int4:rule=minmax,block=1x128",)
_INT8 = ("bf16 @ int8",)

_NIBBLES = NativeForm("low")
_UNSIGNED_NIBBLES = NativeForm("low", unsigned=True)
_UNSIGNED = NativeForm(unsigned=True)

_CUTLASS = (
    GemmKernel(
        calls.cutlass,
        ("fp8:block=tensor @ fp8:block=tensor", "fp8:block=row @ fp8:block=row", "int8 @ int8"),
        multiple=(1, 16, 16),
    ),
    GemmKernel(
        calls.cutlass_blocks,
        ("fp8:block=1x128 @ fp8:block=128x128",),
        a=NativeForm(scale_layout="transposed"),
        multiple=(1, 16, 16),
    ),
    GemmKernel(calls.cutlass_zero_points, ("int8:rule=minmax @ int8",), multiple=(1, 16, 16)),
)

_MARLIN = (
    GemmKernel(calls.marlin_integers, _INT4, b=_UNSIGNED_NIBBLES, settings={"element": "uint4b8"}),
    GemmKernel(calls.marlin_integers, _INT4_WITH_ZERO_POINTS, b=_UNSIGNED_NIBBLES, settings={"element": "uint4"}),
    GemmKernel(calls.marlin_integers, _INT8, b=_UNSIGNED, settings={"element": "uint8b128"}),
    GemmKernel(calls.marlin_fp8, ("bf16 @ fp8:block=row",)),
    GemmKernel(calls.marlin_nvfp4, ("bf16 @ nvfp4", "fp16 @ nvfp4"), b=_NIBBLES),
    GemmKernel(calls.marlin_mxfp4, ("bf16 @ mxfp4",), b=_NIBBLES),
)


class _Vllm(LibraryGemm):
    device = "cuda"
    library = Vllm.library

    def load(self) -> None:
        operators()


class VllmGemm(_Vllm):
    name = "vllm"
    capability = ADA
    options = ("fp32_reduce",)
    helpers = (operators, calls.type_id, calls.words, calls.shuffled, calls.marlin_scales, calls.marlin)
    note = (
        "`cutlass_scaled_mm` and `cutlass_scaled_mm_azp`; for 16-bit activations, `gptq_marlin_repack` and "
        "`marlin_gemm`, with the scales prepared as its loader does, which drops subnormal NVFP4 scales. "
        "`fp32-reduce=false` clears Marlin's `use_fp32_reduce`."
    )

    def __init__(self, fp32_reduce: str = "true") -> None:
        self._fp32_reduce = parse_flag(fp32_reduce, "fp32-reduce")

    def kernels(self) -> Sequence[GemmKernel]:
        marlin = (
            replace(kernel, multiple=(1, 64, 128), settings={**kernel.settings, "fp32_reduce": self._fp32_reduce})
            for kernel in _MARLIN
        )
        return (*_CUTLASS, *marlin)


class MacheteGemm(_Vllm):
    name = "vllm_machete"
    capability = HOPPER
    helpers = (operators, calls.type_id, calls.words)
    note = "`machete_prepack_B` and `machete_mm`, which takes a zero point as an offset in the activations' dtype."

    def kernels(self) -> Sequence[GemmKernel]:
        int4 = GemmKernel(calls.machete, b=_UNSIGNED_NIBBLES, multiple=(1, 128, 128))
        int8 = GemmKernel(calls.machete, b=_UNSIGNED, multiple=(1, 128, 64))
        return (
            replace(int4, products=_INT4, settings={"element": "uint4b8", "group": 128}),
            replace(int4, products=_INT4_WITH_ZERO_POINTS, settings={"element": "uint4", "group": 128}),
            replace(int8, products=_INT8, settings={"element": "uint8b128", "group": -1}),
        )
