"""Why a decoder's values are wrong. Each suspect is a decoder with one defect."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...backends.spec.formats import E8M0, FLOAT32_MAX, INPUT_DTYPES
from ..judge.evidence import Evidence
from . import Attribution


def blame_decoder(evidence: Evidence, decoded: Tensor, wrong: Tensor) -> list[Attribution]:
    """`wrong` marks elements. A suspect is named for the blocks where it gives the very same wrong values."""
    numbers = wrong.any(dim=1).nonzero()[:, 0]
    if not len(numbers):
        return []
    given = decoded[numbers]
    right = ~wrong[numbers]
    unclaimed = torch.ones_like(numbers, dtype=torch.bool)
    found = []
    for suspect, values in _suspects(evidence[numbers]):
        same = (values == given) | (values.isnan() & given.isnan())
        claimed = unclaimed & (same | right).all(dim=1)
        if claimed.any():
            unclaimed &= ~claimed
            found.append(suspect.of(numbers[claimed]))
    if unclaimed.any():
        text = "a decoded value must be its code times its scale; the cause is unexplained"
        found.append(Attribution("unexplained-decode", text, numbers[unclaimed]))
    return found


def _suspects(evidence: Evidence) -> Iterator[tuple[Attribution, Tensor]]:
    recipe = evidence.recipe
    exact = evidence.decoded
    if recipe.scale_format is E8M0:
        shifted = (evidence.scales.int() << 23).view(torch.float32)[:, None]
        text = "scale byte 0 is read as 0.0 and byte 255 as Inf, not 2^-127 and NaN"
        yield Attribution("decode-e8m0", text), evidence.code_values.float() * shifted
    if recipe.two_level:
        early = torch.where(exact.abs() * recipe.numerator > FLOAT32_MAX, exact * torch.inf, exact)
        yield Attribution("decode-overflow", "amax is multiplied in before the division, and overflows"), early.float()
    for name in ("bf16", "fp16"):
        narrowed = exact.float().to(INPUT_DTYPES[name]).float()
        yield Attribution("decode-narrowed", f"values pass through {name}"), narrowed
