"""Holds each weight against the marks of trained weights, on samples of its rows."""

from collections.abc import Iterator, Sequence
from itertools import islice

from ...checkpoint import Checkpoint
from ...files.names import is_embedding, is_head, last_word, layer_and_kind, split_expert
from ...flaws import Flaw
from ...weight import Weight
from .codes import clipped_codes, misread_signs, random_codes
from .links import Partners
from .losses import crushed_columns, emptied_columns, emptied_rows, lost_outlier
from .means import is_balanced, shifted_mean
from .order import misordered_columns
from .rope import mispaired_rows
from .sample import RowSample
from .scales import misplaced_scales
from .sizes import Sizes

_SMALLEST_SIDE = 64
_EVERY_NTH_EXPERT = 16


class Marks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._links = Partners(checkpoint)
        self._sizes = Sizes(checkpoint)

    def flaws(self, weights: Sequence[Weight]) -> list[Flaw]:
        """At most one for a module, since one fault destroys several marks."""
        found = (flaw for weight in filter(_may_bear_marks, weights) for flaw in self._tests(weight) if flaw)
        return list(islice(found, 1))

    def _tests(self, weight: Weight) -> Iterator[Flaw | None]:
        """Those that can name a repair come before those that the same fault would set off."""
        checkpoint, name = self._checkpoint, weight.module
        is_thorough = _number_of_expert(weight) % _EVERY_NTH_EXPERT == 0
        last = RowSample.at_the_end(weight)
        sample = RowSample.of(weight) if is_thorough else last
        yield misread_signs(sample)
        yield random_codes(sample) or random_codes(last)
        yield emptied_rows(sample) or emptied_rows(last)
        if not is_thorough:
            yield self._sizes.unscaled(sample)
            return
        if is_balanced(name, checkpoint):
            yield shifted_mean(sample) or clipped_codes(sample)
        yield misplaced_scales(sample)
        yield self._sizes.unscaled(sample) or self._sizes.outsized(sample)
        yield self._links.flaw(weight)
        norm = checkpoint.wiring.norm_before(name)
        gain = checkpoint.folder.gain_of(norm) if norm else None
        if gain is not None and len(gain) == weight.shape[1] and gain.isfinite().all():
            yield emptied_columns(sample, gain) or crushed_columns(sample, gain) or misordered_columns(sample, gain)
        yield mispaired_rows(sample, checkpoint.folder)
        if last_word(name) == "down_proj" and "relu" not in str(checkpoint.folder.architecture.setting("hidden_act")):
            yield lost_outlier(sample)  # After a ReLU, GPTQ zeroes the columns that it never saw used.


def _may_bear_marks(weight: Weight) -> bool:
    """Outside the layers there are tables that nobody has trained, such as sines for positions."""
    name = weight.module
    return min(weight.shape) >= _SMALLEST_SIDE and bool(layer_and_kind(name)[0] or is_embedding(name) or is_head(name))


def _number_of_expert(weight: Weight) -> int:
    found = split_expert(weight.module)
    return found[1] if found else weight.expert or 0
