# pyright: reportAttributeAccessIssue=false, reportCallIssue=false
"""Calls of vLLM's compiled operators. They load alone, so none of its Python is imported.

Each function allocates its outputs as vLLM's own wrapper of that operator does.
"""

from typing import Any

import torch


def operators() -> Any:
    import importlib.util

    if not hasattr(torch.ops._C, "dynamic_scaled_int8_quant"):
        package: Any = importlib.util.find_spec("vllm")
        torch.ops.load_library(f"{package.submodule_search_locations[0]}/_C_stable_libtorch.abi3.so")
    return torch.ops._C


def quantize_fp8(x: torch.Tensor, by_row: bool) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), 1) if by_row else 1, dtype=torch.float32)
    if by_row:
        operators().dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
    else:
        operators().dynamic_scaled_fp8_quant(codes, x, scales)
    return {"codes": codes, "scales": scales}


def quantize_static_fp8(x: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    operators().static_scaled_fp8_quant(codes, x, scales, None)
    return {"codes": codes}


def quantize_fp8_groups(x: torch.Tensor, size: int, element: str, pow2: bool) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=getattr(torch, element))
    scales = x.new_empty((len(x), x.shape[1] // size), dtype=torch.float32)
    largest = torch.finfo(codes.dtype).max
    operators().per_token_group_fp8_quant(x, codes, scales, size, 1e-10, -largest, largest, pow2, False, False)
    return {"codes": codes, "scales": scales}


def quantize_packed_groups(x: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    shape = (len(x), -(-x.shape[1] // (4 * size)))
    scales = x.new_empty_strided(shape, (1, -(-len(x) // 4) * 4), dtype=torch.int32)
    operators().per_token_group_fp8_quant_packed(x, codes, scales, size, 1e-10, -448.0, 448.0)
    return {"codes": codes, "scales": scales}


def quantize_int8(x: torch.Tensor, asymmetric: bool) -> dict[str, Any]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    zero_points = torch.empty_like(scales, dtype=torch.int32) if asymmetric else None
    operators().dynamic_scaled_int8_quant(codes, x.contiguous(), scales, zero_points)
    return {"codes": codes, "scales": scales, "zero_points": zero_points}


def quantize_static_int8(
    x: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    operators().static_scaled_int8_quant(codes, x, scales, None if zero_points is None else zero_points.int())
    return {"codes": codes}


def quantize_int8_groups(x: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty((len(x), x.shape[1] // size), dtype=torch.float32)
    operators().per_token_group_quant_int8(x, codes, scales, size, 1e-10, -128.0, 127.0)
    return {"codes": codes, "scales": scales}


def quantize_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales = operators().scaled_fp4_quant(x, global_scale, True)
    return {"codes": codes, "scales": scales}


def silu_mul_static_fp8(x: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
    codes = x.new_empty((len(x), x.shape[1] // 2), dtype=torch.float8_e4m3fn)
    operators().silu_and_mul_quant(codes, x, scales)
    return {"codes": codes}


def silu_mul_groups(x: torch.Tensor, size: int, element: str) -> dict[str, torch.Tensor]:
    codes = x.new_empty((len(x), x.shape[1] // 2), dtype=getattr(torch, element))
    scales = x.new_empty((len(x), codes.shape[1] // size), dtype=torch.float32)
    operators().silu_and_mul_per_block_quant(codes, x, scales, size, None, False)
    return {"codes": codes, "scales": scales}


def silu_mul_masked(x: torch.Tensor, counts: torch.Tensor, pow2: bool) -> dict[str, torch.Tensor]:
    experts, capacity, width = x.shape
    groups = width // 256
    codes = x.new_empty((experts, capacity, width // 2), dtype=torch.float8_e4m3fn)
    scales = x.new_zeros((experts, groups, capacity), dtype=torch.float32).mT
    operators().persistent_masked_m_silu_mul_quant(x, counts, codes, scales, pow2, None)
    return {"codes": codes, "scales": scales}


def silu_mul_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    rows, width = len(x), x.shape[1] // 2
    codes = x.new_empty((rows, width // 2), dtype=torch.uint8)
    scales = x.new_zeros((-(-rows // 128) * 128, -(-width // 64)), dtype=torch.int32)
    operators().silu_and_mul_nvfp4_quant(codes, scales, x, global_scale)
    return {"codes": codes, "scales": scales}


def rmsnorm_static_fp8(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, eps: float
) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    operators().rms_norm_static_fp8_quant(codes, x, weight, scales, eps)
    return {"codes": codes}


def rmsnorm_rows(x: torch.Tensor, weight: torch.Tensor, eps: float, element: str) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=getattr(torch, element))
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    operators().rms_norm_dynamic_per_token_quant(codes, x, weight, scales, eps, None, None)
    return {"codes": codes, "scales": scales}


def rmsnorm_groups(
    x: torch.Tensor, weight: torch.Tensor, eps: float, size: int, element: str
) -> dict[str, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=getattr(torch, element))
    scales = x.new_empty((len(x), x.shape[1] // size), dtype=torch.float32)
    operators().rms_norm_per_block_quant(codes, x, weight, scales, eps, None, None, size, False)
    return {"codes": codes, "scales": scales}
