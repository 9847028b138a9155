"""Which norms have taken factors from the weights that read them."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...weight import Matrix
from ..match import misfit_of
from ..model import Original
from ..rows import OriginalRows

_MOST_ASKED = 4


class Norms:
    def __init__(self, original: Original, source_under: Callable[[Matrix, Tensor], OriginalRows | None]) -> None:
        """`source_under` gives what a matrix should hold, if the norm before it had a certain gain."""
        self._original = original
        self._checkpoint = original.checkpoint
        self._source_under = source_under
        self.original_gain = cache(self._original_gain)
        self.gain = cache(self._gain)

    def is_smoothed(self, norm: str) -> bool:
        theirs = self.original_gain(norm)
        return theirs is not None and not torch.equal(self.gain(norm), theirs)

    def is_unchanged(self, norm: str) -> bool:
        """Producers cast a gain of 1 + w as a whole, and then store w again."""
        theirs, ours = self.original_gain(norm), self._checkpoint.folder.gain_of(norm)
        if theirs is None or ours is None:
            return False
        offset = self._checkpoint.folder.architecture.norm_offset(norm)
        dtype = self._checkpoint.modules[norm].tensors["weight"].read_as
        for held_as in (torch.float32, torch.bfloat16, torch.float16):
            stored = (theirs - offset).to(held_as).float()
            for weight in (stored, theirs.to(held_as).float() - offset, (stored + offset).to(held_as).float() - offset):
                if torch.equal(weight.to(dtype).float() + offset, ours):
                    return True
        return False

    def uncertainty(self, norm: str, gain: Tensor) -> Tensor | float:
        """Where w is near -1, rounding it moves 1 + w by a large share."""
        offset = self._checkpoint.folder.architecture.norm_offset(norm)
        return ((gain - offset).abs() * 2**-8 / gain.abs()).nan_to_num(0, 0) if offset else 0.0

    def _original_gain(self, norm: str) -> Tensor | None:
        """None unless both models have the norm, with one width."""
        theirs = self._original.module(norm)
        gain = self._original.folder.gain_of(theirs.name) if theirs else None
        ours = self._checkpoint.folder.gain_of(norm)
        return gain if gain is not None and ours is not None and gain.shape == ours.shape else None

    def _gain(self, norm: str) -> Tensor:
        """The checkpoint's, unless that is at fault: then its readers are held against the original's."""
        theirs, ours = self.original_gain(norm), self._checkpoint.folder.gain_of(norm)
        assert theirs is not None and ours is not None
        has_lost_a_channel = ((ours == 0) & (theirs.abs() > theirs.abs().median() / 100)).any()
        if self.is_unchanged(norm) or has_lost_a_channel or not ours.isfinite().all():
            return theirs
        votes = set()
        names = sorted(self._checkpoint.wiring.readers_of(norm), key=lambda name: ".experts." in name)
        readers = (matrix for name in names for matrix in self._checkpoint.matrices(name)[:1])
        asked = 0
        for matrix in readers:
            sources = [self._source_under(matrix, gain) for gain in (theirs, ours)]
            if sources[0] and sources[1] and sources[1].changes:
                before, after = (misfit_of(matrix, source) for source in filter(None, sources))
                if min(before, after) < 1:
                    votes.add(after < before)
                asked += 1
            if asked == _MOST_ASKED or True in votes:
                break
        # Readers that fit neither gain have a fault of their own, which they are reported for.
        return ours if True in votes or (asked and not votes) else theirs
