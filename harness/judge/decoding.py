"""Did a decoder give each code the value that it stands for?"""

import torch
from torch import Tensor

from ...backends.spec.formats import FLOAT32_MAX, FLOAT32_TINY
from . import allowances
from .evidence import Evidence


def misdecoded(evidence: Evidence, values: Tensor) -> Tensor:
    """Which of `values`, one block per row, are further from the exact product than float32 arithmetic explains."""
    slack = allowances.ROUNDING.limit
    wrong = torch.zeros_like(evidence.codes, dtype=torch.bool)
    for rows in evidence.chunks():
        part = evidence[rows]
        exact = part.decoded
        given = values[rows].double()
        near = (given - exact).abs() <= part.size_of_terms * slack + 2.0**-149
        flushed = (exact.abs() < FLOAT32_TINY) & (given == 0)
        overflowed = (exact.abs() > FLOAT32_MAX * (1 - slack)) & (given == exact * torch.inf)
        right = (near | flushed | overflowed) & (given.isinf() | ~exact.isinf())
        wrong[rows] = ~torch.where(exact.isnan(), given.isnan(), right)
    return wrong
