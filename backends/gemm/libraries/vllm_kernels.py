"""Calls of vLLM's compiled GEMMs. Each prepares its weight as vLLM's loader does, without any of its Python."""

import torch

from ...adapters.vllm_operators import operators


def cutlass(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    operators().cutlass_scaled_mm(out, a, b.T, a_scales, b_scales.T, bias)
    return out


def cutlass_blocks(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """The scales of `a` come transposed."""
    if torch.cuda.get_device_capability() < (9, 0):
        raise NotImplementedError("needs a Hopper GPU or a later one")
    operators().cutlass_scaled_mm(out, a, b.T, a_scales.T, b_scales.T, None)
    return out


def cutlass_zero_points(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    a_zero_points: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    sums = b.sum(dim=1, dtype=torch.int32)[None]
    operators().cutlass_scaled_mm_azp(out, a, b.T, a_scales, b_scales.T, sums, a_zero_points.int(), bias)
    return out


def type_id(name: str) -> int:
    """The number by which the operators know a weight's format."""
    exponent, mantissa, has_sign, bias, is_finite, nan_style = {
        "uint4": (0, 4, 0, 0, 0, 1),
        "uint4b8": (0, 4, 0, 8, 0, 1),
        "uint8b128": (0, 8, 0, 128, 0, 1),
        "e4m3": (4, 3, 1, 0, 1, 2),
        "e2m1": (2, 1, 1, 0, 1, 0),
    }[name]
    return exponent | mantissa << 8 | has_sign << 16 | bias << 17 | is_finite << 49 | nan_style << 50


def words(codes: torch.Tensor) -> torch.Tensor:
    """From N rows of bytes to N columns of int32."""
    return codes.clone(memory_format=torch.contiguous_format).view(torch.int32).T


def shuffled(values: torch.Tensor, rows: int, columns: int, run: int = 1) -> torch.Tensor:
    """The last axis is cut into small matrices, whose entries are runs of values, and each is transposed."""
    return values.reshape(-1, rows, columns, run).transpose(1, 2).reshape(values.shape).contiguous()


def marlin_scales(scales: torch.Tensor) -> torch.Tensor:
    """A row for each group, in the order in which the kernel's threads read it."""
    return shuffled(scales.T, 8, 8) if scales.shape[1] > 1 else shuffled(scales.T, 4, 4, run=2)


def marlin(
    a: torch.Tensor,
    b: torch.Tensor,
    element: str,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    fp32_reduce: bool,
    zero_points: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """The scales and zero points are in Marlin's form already."""
    (m, k), n = a.shape, len(b)
    packed = operators().gptq_marlin_repack(words(b).contiguous(), k, n, 8 * b.shape[1] // k)
    bias = None if bias is None else shuffled(bias, 4, 4, run=2)
    locks = a.new_zeros(4 * torch.cuda.get_device_properties(a.device).multi_processor_count, dtype=torch.int32)
    operands = (a, None, packed, bias, scales, tensor_scale, zero_points, locks)
    return operators().marlin_gemm(
        *operands, type_id(element), m, n, k, use_atomic_add=False, use_fp32_reduce=fp32_reduce, is_zp_float=False
    )


def marlin_integers(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    element: str,
    fp32_reduce: bool,
    b_zero_points: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    zero_points = None
    if b_zero_points is not None:
        nibbles = shuffled(shuffled(b_zero_points.T, 8, 8), 4, 2)
        zero_points = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    return marlin(a, b, element, marlin_scales(b_scales.to(a.dtype)), bias, fp32_reduce, zero_points)


def marlin_fp8(
    a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, fp32_reduce: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """The kernel shifts a code's bits into 16, and leaves the difference of the exponents' biases to the scale."""
    scales = b_scales.to(a.dtype) * 2.0 ** (120 if a.dtype == torch.bfloat16 else 8)
    return marlin(a, b, "e4m3", marlin_scales(scales), bias, fp32_reduce)


def marlin_mxfp4(
    a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, fp32_reduce: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    scales = shuffled(marlin_scales(b_scales), 2, 2).view(torch.float8_e8m0fnu)
    return marlin(a, b, "e2m1", scales, bias, fp32_reduce)


def marlin_nvfp4(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    b_tensor_scale: torch.Tensor,
    fp32_reduce: bool,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """The kernel's scales have five exponent bits and no subnormals.

    For bf16 the loader first doubles them all while the largest fits. Those that are still subnormal become zero.
    """
    values = b_scales.view(torch.float8_e4m3fn).float()
    largest = values.max()
    lift = torch.ones_like(largest)
    if a.dtype == torch.bfloat16:
        lift = torch.where(largest > 0, (448 / largest).log2().floor().exp2(), lift)
    codes = (values * lift).to(torch.float8_e4m3fn).view(torch.uint8)
    rebiased = torch.where(codes >= 8, codes + (15 << 3), 0)
    scales = shuffled(marlin_scales(rebiased), 2, 2).view(torch.float8_e4m3fn)
    tensor_scale = b_tensor_scale.reshape(1) * 2.0 ** (119 if a.dtype == torch.bfloat16 else 7) / lift
    return marlin(a, b, "e2m1", scales, bias, fp32_reduce, tensor_scale=tensor_scale)


def machete(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    element: str,
    group: int,
    b_zero_points: torch.Tensor | None = None,
) -> torch.Tensor:
    """It reads a weight as `code * scale + offset`. A group of -1 is a whole row."""
    if torch.cuda.get_device_capability() != (9, 0):
        raise NotImplementedError("needs a Hopper GPU")
    packed = operators().machete_prepack_B(words(b), a.dtype, type_id(element), a.dtype)
    scales = b_scales.T.to(a.dtype).contiguous()
    offsets = None if b_zero_points is None else (-scales * b_zero_points.T).contiguous()
    return operators().machete_mm(a, packed, type_id(element), None, scales, offsets, group, None, None, None)
