"""Families that do not depend on the recipe. They are drawn on the device, so they can be of any size."""

from pathlib import Path

import torch

from ..backends.machine import nvrtc
from ..backends.spec.grid import ceil_div
from .stream import Stream, quantiles, to_normal, to_uniform

_FUSED = Path(__file__).with_name("draw_normal.cu")

PLAIN = {"normal": 1.0, "loud": 16.0, "quiet": 0.01, "uniform": None}
"""The standard deviation of each normal family. `uniform` covers [0, 1)."""


def draw_plain(family: str, out: torch.Tensor, stream: Stream) -> torch.Tensor:
    deviation = PLAIN.get(family, 1.0)
    if deviation is not None and nvrtc.accelerates(out):
        kernel = nvrtc.kernel(_FUSED, DTYPE=nvrtc.DTYPE_MACROS[out.dtype])
        groups = ceil_div(out.numel(), 256 * 8)
        kernel.launch(groups, 256, out, quantiles(out.device), out.numel(), *stream.key(), deviation)
        return out
    return stream.fill(out, to_uniform if deviation is None else lambda words: to_normal(words) * deviation)
