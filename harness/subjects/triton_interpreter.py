"""Triton's interpreter casts between float types otherwise than a GPU does: it makes 64 of 127.9 in E4M3.

A sound kernel would be blamed for that, so while a backend is called the interpreter gets the GPU's casts.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ...backends.spec.formats import raw_bits

INTERPRETER_REMARK = (
    "ran in Triton's interpreter, whose own float casts are wrong (it makes 64 of 127.9 in E4M3), so samebits put a "
    "GPU's casts in their place. Confirm the result on a GPU"
)

_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


@contextmanager
def with_a_gpus_casts(on_use: Callable[[], None]) -> Iterator[None]:
    interpreter: Any = sys.modules.get("triton.runtime.interpreter")
    original = getattr(interpreter, "_convert_float", None)
    if original is None:
        yield
        return

    def convert(data: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        if source.name not in _DTYPES or target.name not in _DTYPES or getattr(rounding, "name", "RTNE") != "RTNE":
            return original(data, source, target, rounding)
        on_use()
        return _cast(data, _DTYPES[source.name], _DTYPES[target.name])

    interpreter._convert_float = convert
    try:
        yield
    finally:
        interpreter._convert_float = original


def _cast(data: np.ndarray, source: torch.dtype, target: torch.dtype) -> np.ndarray:
    """From bits to bits. Triton's casts to FP8 saturate."""
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(source).float()
    if target.itemsize == 1:
        values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
    return raw_bits(values.to(target)).numpy().view(f"uint{8 * target.itemsize}").reshape(data.shape)
