"""Did a decoder give each code the value that it stands for?"""

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_MAX, FLOAT32_TINY
from .evidence import Evidence
from .rules import SLACK


def misdecoded(evidence: Evidence, values: Tensor) -> Tensor:
    """Which of `values`, one block per row, are further from the exact product than float32 arithmetic explains."""
    wrong = torch.zeros_like(evidence.codes, dtype=torch.bool)
    for rows in evidence.chunks():
        exact, given = evidence[rows].decoded(), values[rows].double()
        right = (given - exact).abs() <= exact.abs() * SLACK + 2.0**-149
        right |= (exact.abs() < FLOAT32_TINY) & (given == 0)
        right |= (exact.abs() > FLOAT32_MAX * (1 - SLACK)) & (given == exact * torch.inf)
        wrong[rows] = ~torch.where(exact.isnan(), given.isnan(), right & (given.isinf() | ~exact.isinf()))
    return wrong
