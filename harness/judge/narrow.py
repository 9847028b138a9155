"""Values that were rounded to an input dtype, in the judge's own float64 arithmetic."""

import math

import torch
from torch import Tensor


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values that `dtype` holds, ties to even, with Inf beyond its largest."""
    limits = torch.finfo(dtype)
    binade = (values.abs().view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    step = binade.clamp(limits.tiny, 2.0**128) * limits.eps
    nearest = (values / step).round() * step
    return torch.where(nearest.abs() > limits.max, nearest * math.inf, nearest)


def is_rounding_of(stored: Tensor, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether `stored` is some value from `least` to `greatest`, rounded to `dtype`."""
    in_range = (rounded(least, dtype) <= stored) & (stored <= rounded(greatest, dtype))
    return in_range & (rounded(stored, dtype) == stored)


def sixteen_bit(*dtypes: torch.dtype) -> list[torch.dtype]:
    return [dtype for dtype in dict.fromkeys(dtypes) if dtype.itemsize == 2]
