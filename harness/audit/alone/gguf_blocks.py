"""What GGUF's blocks show without the original. Their scales are read in place, and only a faulty part is decoded."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..flaws import Flaw, gathered
from ..gguf.weight import GgufWeight
from .codes_and_scales import Values
from .holes import may_have_a_hole

_PART = 2**23


def read_blocks(weight: GgufWeight) -> Values:
    flaws: list[Flaw] = []
    peak = 0.0
    has_zeros = False
    for rows in weight.runs(_PART):
        blocks = weight.blocks(rows)
        has_zeros = has_zeros or may_have_a_hole(blocks)
        scales = _outer_scales(weight, blocks)
        is_broken = ~np.isfinite(scales.sum(axis=1))
        peak = max(peak, float(np.abs(scales[~is_broken, 0]).max(initial=0)) * weight.factor)
        if is_broken.any():
            flaws.append(_non_finite(weight, rows, is_broken))
    return Values(gathered(flaws), peak, [weight.codes.stored] if has_zeros else [])


def flaws_in_blocks(values: Sequence[Values]) -> Iterator[Flaw]:
    """An fp16 scale is zero under the tiny values of an unused token or expert, but not throughout a module."""
    if not any(each.peak or each.flaws for each in values):
        yield Flaw("vanished-scale", "every one of its scales is zero, so the weight is lost")


def _outer_scales(weight: GgufWeight, blocks: np.ndarray) -> np.ndarray:
    """Those that each block has for itself, as one row."""
    kind = weight.type
    if kind.halves:
        return np.stack([blocks.view(np.float16)[:, start // 2] for start in kind.halves], axis=1).astype(np.float32)
    if kind.name == "MXFP4":
        return np.where(blocks[:, :1] == 255, np.nan, np.exp2(blocks[:, :1] - 128.0))
    if kind.name == "NVFP4":  # llama.cpp takes NaN for zero, and drops the sign.
        largest = blocks[:, :4].max(axis=1, keepdims=True)
        return np.where(largest >= 127, np.nan, np.where(largest > 0, np.exp2((largest >> 3) - 8.0), 0))
    words = blocks.view(np.uint16)[:, -4:] >> 12  # IQ1_M has a digit of its scale in each of four words.
    return (words << np.array([0, 4, 8, 12], np.uint16)).sum(axis=1, dtype=np.uint16).view(np.float16)[:, None]


def _non_finite(weight: GgufWeight, rows: range, is_broken: np.ndarray) -> Flaw:
    row, block = divmod(int(is_broken.argmax()), len(is_broken) // len(rows))
    place = f"row {rows.start + row:,}, column {block * weight.type.sizes[0]:,}"
    text = f"{weight.subject} scales hold NaN or Inf, first at {place}"
    return Flaw("non-finite-scale", text, blocks=int(is_broken.sum()))
