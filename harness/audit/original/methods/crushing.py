"""Changes that cancel exactly, and still cost a model its weights, since rounding comes between the two halves."""

import statistics
from functools import cache

import torch

from ...files.names import without_numbers
from ...flaws import Flaw
from ...weight import Weight
from ..changes import Scale, Turn
from ..expected.expectations import Expectations
from ..match import Match, relative

_ANYWHERE = 0.7
"""This and the next are errors in the original's own units. SmoothQuant leaves 0.5 in one layer of a sound SmolLM2."""
_THROUGHOUT = 0.2
"""For the median layer, in which AWQ and SmoothQuant leave up to 0.15 at 4 bits."""
_MOST_SAMPLED = 7


class Crushing:
    def __init__(self, expectations: Expectations) -> None:
        self._expectations = expectations
        self._checkpoint = expectations.original.checkpoint
        self._usual_error = cache(self._median_over_layers)

    def flaw_of(self, match: Match) -> Flaw | None:
        error = _undone_error(match)
        limit = max(_THROUGHOUT, 1.6 * match.ideal_error)
        if error <= limit or (error <= _ANYWHERE and self._usual_error(without_numbers(match.weight.module)) <= limit):
            return None
        text = f"{match.weight.subject} smoothing or rotation cancels, and magnifies what rounding loses"
        return Flaw("magnified-error", f"{text}: with it undone, the relative error is {error:.3g}")

    def _median_over_layers(self, kind: str) -> float:
        names = [name for name in self._checkpoint.modules if without_numbers(name) == kind]
        errors = []
        for name in names[:: -(-len(names) // _MOST_SAMPLED)]:
            for weight in self._checkpoint.matrices(name)[:1]:
                if isinstance(weight, Weight) and (source := self._expectations.source(weight)):
                    errors.append(_undone_error(Match(weight, source)))
        return statistics.median(errors) if errors else 0.0


def _undone_error(match: Match) -> float:
    """What rounding to nearest leaves in the sample, once the changes to its columns are taken back."""
    factors = torch.ones(match.weight.shape[1], dtype=torch.float64)
    for change in reversed(match.source.column_changes):
        if not isinstance(change, Scale):
            break
        factors = factors * change.factors
    weights = match.weight.by_groups(factors).square().reciprocal().nan_to_num(0, 0)
    errors, sizes = match.sample_ideal.sum(dim=0).double(), match.sample.task.x.double().square().sum(dim=0)
    error = relative(float(errors @ weights), float(sizes @ weights))
    for change in match.source.changes:
        error *= change.magnification if isinstance(change, Turn) else 1
    return error
