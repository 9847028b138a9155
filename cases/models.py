"""Cases as models have them: weights, gradients and activations, from one token to a long prefill.

Tuned kernels choose their code by shape, so these cases differ in shape more than in values. They are cheap to draw at
any size, on the device. As with the other families, the bits that a case id stands for must never change.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..backends.spec.grid import ceil_div, chunks
from .canvas import power_of_two
from .stream import Stream

_POOL = 2**17 - 1
"""The normal values repeat after so many, under other factors. It is a prime, so no row or tile falls in step."""

_Factors = tuple[Tensor, Tensor]
"""One for each row, and one for each column."""


def _weights(draw: Stream, rows: int, columns: int, dtype: torch.dtype) -> _Factors:
    return draw.uniform(rows, low=0.01, high=0.03), draw.choice(columns, of=(*[1] * 30, 0.3, 4))


def _activations(draw: Stream, rows: int, columns: int, dtype: torch.dtype) -> _Factors:
    return draw.uniform(rows, low=0.3, high=1.5), draw.choice(columns, of=(*[1] * 254, 20, 60))


def _small_gradients(draw: Stream, rows: int, columns: int, dtype: torch.dtype) -> _Factors:
    """The smallest that training holds: about 1e-8, or fp16's smallest normal value."""
    least = 2.0**-14 if dtype == torch.float16 else 2.0**-27
    return least * draw.uniform(rows, low=1, high=2), torch.ones(columns)


def _gradients(draw: Stream, rows: int, columns: int, dtype: torch.dtype) -> _Factors:
    """From those up to about 1e-3, or 1e-2 in fp16, by token and by band of 128 channels."""
    binades = 4 if dtype == torch.float16 else 9
    by_row = _small_gradients(draw, rows, columns, dtype)[0] * power_of_two(draw.integers(rows, high=binades))
    by_band = power_of_two(draw.integers(ceil_div(columns, 128), high=binades + 1))
    return by_row, by_band.repeat_interleave(128)[:columns]


MODEL_FAMILIES: dict[str, Callable[[Stream, int, int, torch.dtype], _Factors]] = {
    "weights": _weights,
    "activations": _activations,
    "gradients": _gradients,
    "small-gradients": _small_gradients,
}


def draw_as_in_a_model(family: str, out: Tensor, draw: Stream) -> Tensor:
    """For a tensor that is not empty."""
    matrix = out.view(-1, out.shape[-1])
    rows, columns = matrix.shape
    pool = draw.normal(min(_POOL, out.numel())).float().to(out.device)
    by_row, by_column = (each.float().to(out.device) for each in MODEL_FAMILIES[family](draw, rows, columns, out.dtype))
    for part in chunks(rows, columns, out.device):
        count = (part.stop - part.start) * columns
        normal = pool.roll(-(part.start * columns % _POOL)).repeat(ceil_div(count, _POOL))[:count]
        matrix[part] = normal.view(-1, columns).mul_(by_row[part, None]).mul_(by_column)
    if family == "activations":  # Every 16th token, from the first on, has one massive value.
        tokens = torch.arange(0, rows, 16)
        massive = draw.uniform(len(tokens), low=1000, high=3000) * draw.signs(len(tokens))
        matrix[tokens, draw.integers(len(tokens), high=columns)] = massive.float().to(out)
    return out


def expert_count(rows: int) -> int:
    """Among how many experts a matrix's rows are dealt out. With few tokens, most get none."""
    return 264 if rows < 1024 else 512


def tokens_by_expert(units: int) -> tuple[int, ...]:
    """For `fp8-experts`, in units of 128 rows. The last expert always has some."""
    experts = expert_count(128 * units)
    ends = [math.floor(units * (expert / experts) ** 2) for expert in range(experts + 1)]
    return tuple(ends[expert + 1] - ends[expert] for expert in range(experts))
