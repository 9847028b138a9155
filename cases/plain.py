"""Families that do not depend on the recipe. They are drawn on the device, so they can be of any size."""

import torch

from .stream import Stream, to_normal, to_uniform

PLAIN = {"normal": 1.0, "loud": 16.0, "quiet": 0.01, "uniform": None}
"""The standard deviation of each normal family. `uniform` covers [0, 1)."""


def draw_plain(family: str, out: torch.Tensor, stream: Stream) -> torch.Tensor:
    deviation = PLAIN.get(family, 1.0)
    return stream.fill(out, to_uniform if deviation is None else lambda words: to_normal(words) * deviation)
