"""The functions of libdevice that quantizers call, which Triton's interpreter lacks."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from . import NotInterpreted
from .arithmetic import Handle, computed, handle


def _half_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(0.5, x))


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    return 32 - np.frexp(x.astype(np.uint32))[1]


def _exponent(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, -np.inf, np.frexp(x)[1] - 1)


# By name, without the prefix of the library or the suffix of the precision.
_FLUSHING: dict[str, Callable[..., np.ndarray]] = {
    "round": _half_away,
    "llround": _half_away,
    **dict.fromkeys(("rint", "nearbyint", "llrint", "float2int_rn", "float2uint_rn"), np.rint),
    **dict.fromkeys(("trunc", "float2int_rz", "float2uint_rz"), np.trunc),
    **dict.fromkeys(("floor", "float2int_rd", "float2uint_rd"), np.floor),
    **dict.fromkeys(("ceil", "float2int_ru", "float2uint_ru"), np.ceil),
    **dict.fromkeys(("fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("sqrt", "fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    "exp2": np.exp2,
    "fast_exp": np.exp,
    "fast_log2": np.log2,
    "fast_fdivide": lambda x, y: x * np.where(np.abs(y) > 2.0**126, 0, 1 / y),
    "saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "fabs": np.abs,
}
_EXACT: dict[str, Callable[..., np.ndarray]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "pow": np.power,
    "powi": np.power,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "abs": np.abs,
    "copysign": np.copysign,
    "ldexp": np.ldexp,
    "scalbn": np.ldexp,
    "ilogb": _exponent,
    "signbit": np.signbit,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finite": np.isfinite,
    "clz": _leading_zeros,
}
_REINTERPRETING = {"float_as_int": np.int32, "float_as_uint": np.uint32, "int_as_float": "f4", "uint_as_float": "f4"}


def call(builder: Any, library: str, path: str, symbol: str, operands: list[Handle], dtype: Any, pure: bool) -> Handle:
    """`symbol` is NVIDIA's, as in __nv_roundf, or AMD's, as in __ocml_round_f32."""
    name = re.sub(r"^__(nv|ocml)_|_f(32|64)$", "", symbol)
    if name in _REINTERPRETING:
        return handle(operands[0].data.view(_REINTERPRETING[name]), dtype)
    for plain in (name, name.removesuffix("f")):
        if function := _FLUSHING.get(plain) or _EXACT.get(plain):
            return computed(function, operands, dtype, flushes=plain in _FLUSHING)
    raise NotInterpreted(f"it does not have libdevice's {symbol}")


def assembly(*arguments: Any) -> None:
    raise NotInterpreted("it cannot run inline assembly")
