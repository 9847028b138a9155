"""Inputs for fused kernels. A family is drawn for the quantizer, and then becomes the input of the transform.

Where a family aims at particular values, the input is made so that the transform gives those, exactly if it can.
As with the families, the bits that a case id stands for must never change.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.spec import Task
from ..backends.spec.transforms.hadamard import butterfly
from .canvas import power_of_two
from .noise import NOISE_FAMILIES
from .stream import Stream

_AIMED = ("ties", "boundaries", "scale-ties", "near-ties", "saturation", "powers", *NOISE_FAMILIES)
_OF_EVERY_SIZE = ("spread", "tiny", "signed-zeros", "largest", "smallest")
_HARD_GATES = (-3e4, -200, -104, -90, -87, -60, -30, -17, -11, -7, -4, 4, 7, 11, 17, 30, 60, 90, 200, 3e4)


def with_transform_input(task: Task, family: str, seed: int) -> Task:
    """`task.x` holds the family's values in the output's shape."""
    drawn = task.x.cpu().double()
    stream = Stream(f"{task.recipe['before']}/{family}/{seed}")
    made = _INPUTS[task.recipe["before"]](replace(task, x=drawn), task.x.dtype, family, stream)
    largest = torch.finfo(task.x.dtype).max
    x = torch.where(made.x.isfinite(), made.x.clamp(-largest, largest), made.x)
    weight = None if made.weight is None else made.weight.to(task.x.dtype)
    return replace(made, x=x.float().to(task.x.dtype), weight=weight).to(task.x.device)


def _exponent(values: Tensor) -> Tensor:
    """Of the next power of two above each."""
    return torch.frexp(values.nan_to_num(0, 0, 0)).exponent.long()


def _silu_mul(task: Task, dtype: torch.dtype, family: str, draw: Stream) -> Task:
    up = task.x
    if family in (*_AIMED, *_OF_EVERY_SIZE):  # silu is the identity here.
        gate = draw.choice(*up.shape, of=(32, 32, 64) if dtype == torch.float16 else (32, 64, 128))
        up = up / gate
    elif family == "gates":
        grid = Task(task.recipe.without_transform, up).grid
        by_block = draw.choice(grid.count, 1, of=_HARD_GATES)
        mixed = draw.choice(grid.count, grid.size, of=_HARD_GATES)
        gate = grid.join(torch.where(draw.integers(grid.count, 1, high=3) == 0, mixed, by_block))
        gate = gate * draw.uniform(*up.shape, low=0.9, high=1.1)
        # Up makes good what the gate takes away, as far as the dtype allows, so that the product matters.
        shrunk_by = (-1.4427 * gate).clamp(0, 12 if dtype == torch.float16 else 100).long() - _exponent(gate)
        up = up * power_of_two(shrunk_by)
    else:
        gate = draw.normal(*up.shape) * 2
    return replace(task, x=torch.cat((gate, up), dim=-1))


def _rmsnorm(task: Task, dtype: torch.dtype, family: str, draw: Stream) -> Task:
    x = task.x
    width = x.shape[-1]
    if family in _AIMED and x.numel():
        # Beside so large an eps the row's own mean hardly counts, and the weight undoes what is left.
        narrow = dtype == torch.float16
        x = x * power_of_two((8 if narrow else 40) - _exponent(x.abs().max())).clamp(max=1)
        root = power_of_two(_exponent(x.abs().max()) + (7 if narrow else 14))
        return replace(task, x=x, weight=root.repeat(width), eps=float(root) ** 2)
    eps = float(torch.tensor(1e-5 if zlib.crc32(family.encode()) % 2 else 1e-6))
    if family == "near-eps":
        x = x * power_of_two(draw.integers(*x.shape[:-1], 1, low=-15, high=-3))
    elif x.numel():  # No sum of squares may overflow.
        x = x * power_of_two(50 - _exponent(x.abs().amax(dim=-1, keepdim=True))).clamp(max=1)
    weight = (1 + draw.normal(width) / 4) * draw.choice(width, of=(*[1] * 28, -1, 0.05, 6, 0))
    return replace(task, x=x, weight=weight, eps=eps)


def _hadamard(task: Task, dtype: torch.dtype, family: str, draw: Stream) -> Task:
    signs = draw.signs(task.run_length)
    task = replace(task, signs=signs.float())
    if replace(task, x=task.x.float()).unsupported() or not task.x.numel():
        return task
    lines = task.matrix.movedim(task.recipe.run_axis, 1)
    runs = lines.reshape(-1, task.run_length)
    if family == "cancelling":  # A row of H, so all outputs but one are what is left of large terms.
        chosen = draw.integers(len(runs), 1, high=task.run_length) == torch.arange(task.run_length)
        large = power_of_two(draw.integers(len(runs), 1, low=0, high=7)) * draw.uniform(len(runs), 1, low=1, high=2)
        runs = butterfly(chosen * large) * signs + runs * power_of_two(draw.integers(*runs.shape, low=-16, high=-2))
    elif family in _AIMED:
        if family == "ties":  # With few bits, the input can be held in 16.
            runs = _on_a_grid(runs, _exponent(runs) - 5).where(torch.arange(len(runs))[:, None] % 4 > 0, runs)
        runs = butterfly(runs) * signs / math.sqrt(task.run_length)
        runs = _on_a_grid(runs, _exponent(runs.abs().amax(dim=1, keepdim=True)) + task.run_length.bit_length() - 24)
    elif family == "largest":
        runs = runs / (2 * task.run_length)
    matrix = runs.reshape(lines.shape).movedim(1, task.recipe.run_axis)
    return replace(task, x=matrix.reshape(task.x.shape).contiguous())


def _on_a_grid(values: Tensor, exponent: Tensor) -> Tensor:
    step = power_of_two(exponent)
    return (values / step).round() * step


_INPUTS: dict[str, Callable[[Task, torch.dtype, str, Stream], Task]] = {
    "silu-mul": _silu_mul,
    "rmsnorm": _rmsnorm,
    "hadamard": _hadamard,
}
