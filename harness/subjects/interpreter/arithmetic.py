# pyright: reportMissingImports=false
"""A GPU's arithmetic, for an interpreter that keeps bf16 and FP8 as integers and leaves the rest to numpy."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from ....backends.spec.formats import FLOAT32_TINY, raw_bits
from . import NotInterpreted

Handle = Any
"""The interpreter's value: a numpy array as `data`, with its Triton `dtype`."""

_TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def numbers(value: Handle) -> np.ndarray:
    """What it stands for. Floats that numpy lacks become float32."""
    if not _is_held_as_bits(value.dtype):
        return value.data
    if value.dtype.is_bf16():
        return (value.data.astype(np.uint32) << 16).view(np.float32)
    return torch.from_numpy(np.array(value.data)).view(_torch_dtype(value.dtype)).float().numpy()


def handle(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> Handle:
    """The values as a GPU converts them to `dtype`."""
    dtype = dtype.scalar
    if dtype.is_int() and values.dtype.kind == "f":
        values = _truncated(values, dtype)
    if _is_held_as_bits(dtype) or toward_zero:
        values = _rounded_bits(values, _torch_dtype(dtype), toward_zero).view(interpreter._get_np_dtype(dtype))
    return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)


def flushed(values: np.ndarray) -> np.ndarray:
    """Triton builds libdevice to read and write float32 subnormals as zeros."""
    return np.where(np.abs(values) < FLOAT32_TINY, values * 0, values) if values.dtype == np.float32 else values


def computed(function: Callable[..., np.ndarray], operands: list[Handle], dtype: Any, flushes: bool) -> Handle:
    """In float64, and rounded once. numpy's float32 functions are inexact even for exp2(127)."""
    given = [flushed(numbers(each)) if flushes else numbers(each) for each in operands]
    exact = function(*(each.astype(np.float64) if each.dtype.kind == "f" else each for each in given))
    result = handle(exact, dtype)
    return interpreter.TensorHandle(flushed(result.data), result.dtype) if flushes else result


def bf16_constant(value: float) -> Handle:
    return handle(np.array([value], dtype=np.float32), tl.bfloat16)


def with_typed_scalars(convert: Any) -> Any:
    """A kernel's float argument is a float32, which widens a bf16 tensor where a Python number would not."""

    def typed(argument: Any) -> Any:
        if not isinstance(argument, bool | float):
            return convert(argument)
        dtype = tl.int1 if isinstance(argument, bool) else tl.float32
        return tl.tensor(handle(np.array([argument]), dtype), dtype)

    return typed


def reducing_in_float32(apply: Any) -> Any:
    """For Triton's own sums and maxima, which the interpreter hands to numpy."""

    def cast(tensor: Any, dtype: Any) -> Any:
        kind = tensor.type.with_element_ty(dtype) if tensor.shape else dtype
        return tl.tensor(handle(numbers(tensor.handle), dtype), kind)

    def reduce(self: Any, given: Any) -> Any:
        is_tritons = self.combine_fn.fn.__module__ == tl.standard.__name__
        if not (is_tritons and isinstance(given, tuple) and _is_held_as_bits(given[0].dtype)):
            return apply(self, given)
        first, *others = apply(self, (cast(given[0], tl.float32), *given[1:]))
        return (cast(first, given[0].dtype), *others)

    return reduce


def keeping_types(combine_one_by_one: Any) -> Any:
    """For a kernel's own reduction or scan, whose result the interpreter stores unconverted if its type differs."""

    def run(self: Any, given: Any) -> Any:
        combine = self.combine_fn.fn

        def checked(*operands: Any) -> Any:
            returned = combine(*operands)
            for operand, result in zip(given, returned if isinstance(returned, tuple) else (returned,), strict=True):
                if isinstance(result, tl.tensor) and result.dtype != operand.dtype:
                    change = f"{combine.__name__} makes {result.dtype} of {operand.dtype}"
                    raise NotInterpreted(f"{change}, and Triton compiles no reduction that changes its type")
            return returned

        self.combine_fn = SimpleNamespace(fn=checked)
        return combine_one_by_one(self, given)

    return run


def _is_held_as_bits(dtype: Any) -> bool:
    return dtype.is_bf16() or dtype.is_fp8()


def _torch_dtype(dtype: Any) -> torch.dtype:
    if dtype.name not in _TORCH_DTYPES:
        raise NotInterpreted(f"it has no exact conversions for {dtype.name}")
    return _TORCH_DTYPES[dtype.name]


def _truncated(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The conversion saturates and makes 0 of NaN. There is none to 8 bits, so those are the low half of 16."""
    if not dtype.is_int_signed() and ((values <= -1) & (values > -np.inf)).any():
        raise NotInterpreted(f"it casts a negative float to {dtype}, which NVIDIA's GPUs make 0 and AMD's wrap around")
    limits = np.iinfo(f"{'int' if dtype.is_int_signed() else 'uint'}{max(dtype.int_bitwidth, 16)}")
    wide = np.nan_to_num(values.astype(np.float64))
    inside = np.clip(wide, limits.min, np.nextafter(float(limits.max), 0)).astype(limits.dtype)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), inside)


def _rounded_bits(values: np.ndarray, dtype: torch.dtype, toward_zero: bool) -> np.ndarray:
    """Triton's casts to FP8 saturate."""
    wide = torch.from_numpy(np.array(values, dtype=np.float64 if dtype == torch.float32 else np.float32))
    if dtype.itemsize == 1:
        wide = wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    nearest = wide.to(dtype)
    bits = raw_bits(nearest)
    if toward_zero:
        bits = bits - (nearest.float().abs() > wide.abs()).to(bits.dtype)
    return bits.numpy()


def _cast(builder: Any, value: Handle, dtype: Any, rounding: Any = None) -> Handle:
    return handle(numbers(value), dtype, toward_zero=getattr(rounding, "name", None) == "RTZ")


def _elementwise(operate: Any) -> Any:
    """For the builder's operations on one operand or two, whose last argument is the numpy function."""

    def on_numbers(builder: Any, *arguments: Any) -> Handle:
        *operands, function = arguments
        dtype = operands[0].dtype.scalar
        if _is_held_as_bits(dtype):
            result = function(*map(numbers, operands))
            return handle(result, tl.int1 if result.dtype == bool else dtype)
        if operands[0].data.dtype == bool and function in (np.add, np.subtract):  # Both wrap around in one bit.
            arguments = (*operands, np.logical_xor)
        result = operate(builder, *arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    return on_numbers


def _function(function: Callable[..., np.ndarray], flushes: bool = False) -> Callable[[Any], Any]:
    return lambda _: lambda builder, *operands: computed(function, list(operands), operands[0].dtype, flushes)


def _clamp(builder: Any, value: Handle, low: Handle, high: Handle, nans: Any) -> Handle:
    greater, lesser = (np.fmax, np.fmin) if nans.name == "NONE" else (np.maximum, np.minimum)
    return builder.binary_op(builder.binary_op(value, low, greater), high, lesser)


def _dot(dot: Any) -> Any:
    def on_numbers(builder: Any, left: Handle, right: Handle, sum: Handle, precision: Any, *others: Any) -> Handle:
        if left.dtype.is_fp32() and precision.name == "TF32":  # A tensor core passes over the last 13 bits.
            bits = (each.data.view(np.int32) & -(2**13) for each in (left, right))
            left, right = (handle(each.view(np.float32), tl.float32) for each in bits)
        wide = (handle(numbers(each), tl.float32) if _is_held_as_bits(each.dtype) else each for each in (left, right))
        return dot(builder, *wide, sum, precision, *others)

    return on_numbers


def _unsigned(multiply: Any) -> Any:
    def on_bits(builder: Any, *operands: Handle) -> Handle:
        bits = (interpreter.TensorHandle(each.data.view(f"u{each.data.itemsize}"), each.dtype) for each in operands)
        return handle(multiply(builder, *bits).data, operands[0].dtype)

    return on_bits


def _nothing(*arguments: Any) -> None:
    """For hints to the compiler, which a GPU does not check."""


REPAIRS: dict[str, Callable[[Any], Any]] = {
    "cast_impl": lambda _: _cast,
    "create_fp_to_fp": lambda _: _cast,
    "unary_op": _elementwise,
    "binary_op": _elementwise,
    "create_minnumf": lambda _: lambda builder, left, right: builder.binary_op(left, right, np.fmin),
    "create_maxnumf": lambda _: lambda builder, left, right: builder.binary_op(left, right, np.fmax),
    "create_clampf": lambda _: _clamp,
    "create_dot": _dot,
    "create_umulhi": _unsigned,
    "create_fma": _function(lambda x, y, z: x * y + z),
    "create_exp": _function(np.exp),
    "create_log": _function(np.log),
    "create_log2": _function(np.log2),
    "create_exp2": _function(np.exp2, flushes=True),
    "create_floor": _function(np.floor, flushes=True),
    "create_ceil": _function(np.ceil, flushes=True),
    "create_sqrt": _function(np.sqrt, flushes=True),
    "create_rsqrt": _function(lambda x: 1 / np.sqrt(x), flushes=True),
    "create_assume": lambda _: _nothing,
}
"""By method of the interpreter's builder, what makes the new one from the old."""
