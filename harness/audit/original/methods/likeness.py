"""How alike the errors of a weight's rows are.

A method that fits a layer's output puts each row's added error where the inputs do not see it, and so into the
same many directions. Noise goes into no directions in particular, and a change of low rank into very few.
"""

import math
from collections.abc import Callable

import torch

from ..match import Match, difference, median_ratio

_ROWS = 128
_FEWEST_ROWS = 32
_UNCORRELATED = 1.2
"""How many times the error of rounding to nearest a weight may have with no likeness between its rows."""
_PER_LIKENESS = 10
"""GPTQ adds 2 to 7 times as much to the squared ratio as to the likeness, and the more the fewer tokens it has seen."""
_FEW_DIRECTIONS = 8
_CONCENTRATED = 0.13
"""The share of the squared error that may lie in a few directions, beyond the share that noise has there. In the median
weight GPTQ has up to 0.09, and a change of rank 1 that ruins SmolLM2 has 0.24."""


def has_rows_alike(match: Match, uses_gptq: Callable[[], bool], is_tuned: bool) -> bool:
    """Tuning also clips each block on its own, and that error need not be alike."""
    part = match.on_device.middle(_ROWS * match.weight.shape[1])
    errors = difference(part)
    if is_tuned:
        least, greatest = part.task.split(part.decoded).aminmax(dim=1, keepdim=True)
        errors = part.decoded - part.task.grid.join(part.task.split(part.x).clamp(least, greatest))
    ratio = median_ratio(errors.square().sum(dim=1), match.ideal(part).sum(dim=1))
    errors = errors[errors.any(dim=1)][:_ROWS]
    rows, columns = errors.shape
    if rows < _FEWEST_ROWS:
        return True
    for axis in (1, 0, 1):
        errors = torch.nn.functional.normalize(errors, dim=axis, eps=1e-30)
    cosines = (errors @ errors.T).cpu()
    likeness = float((cosines.square().sum() - rows) / (rows * (rows - 1)) * columns)  # 1 for noise.
    if not ratio**2 <= _UNCORRELATED**2 + _PER_LIKENESS * max(likeness - 1, 0):
        return False
    in_a_few = float(torch.linalg.eigvalsh(cosines.nan_to_num(0))[-_FEW_DIRECTIONS:].sum()) / rows
    of_noise = _FEW_DIRECTIONS / rows * (1 + math.sqrt(rows / columns)) ** 2
    # GPTQ does use few directions in the few weights that read massive activations.
    return in_a_few <= of_noise + _CONCENTRATED or uses_gptq()
