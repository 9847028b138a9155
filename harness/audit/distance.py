"""One pass over a weight and its original."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .pairs import Pair, difference, relative
from .rounding import Claim, claims_for


@dataclass(frozen=True)
class Distance:
    errors: torch.Tensor
    """This and the next hold each row's sum of squares."""
    sizes: torch.Tensor
    claim: Claim | None
    """None unless it is rounded to nearest."""

    @property
    def error(self) -> float:
        return relative(float(self.errors.sum()), float(self.sizes.sum()))

    @property
    def far_rows(self) -> torch.Tensor:
        """Which rows of ordinary size are mostly lost."""
        return (self.errors > self.sizes / 2) & (self.sizes > self.sizes.median() / 4)

    @property
    def has_finite_original(self) -> bool:
        return math.isfinite(self.sizes.sum())


def measure(pair: Pair, producers: Sequence[str]) -> Distance:
    """After the first part, a claim that fails gives way only to those that follow from it for the earlier ones."""
    errors = []
    sizes = []
    claims: list[Claim] = []
    for part in pair.parts():
        for sums, values in ((errors, difference(part)), (sizes, part.task.x.float())):
            sums.append(torch.linalg.vector_norm(values, dim=1).double().square())
        is_first = not part.rows.start
        if is_first:
            claims = list(claims_for(part, producers))
        while claims and not claims[0].holds_for(part):
            claims = [claim for claim in claims[1:] if is_first or claim.recipe is None]
    return Distance(torch.cat(errors), torch.cat(sizes), claims[0] if claims else None)
