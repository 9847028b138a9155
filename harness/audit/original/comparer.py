"""How each module stands to its original. What nothing explains is wrong."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ....reports.model import Closeness, Verdict
from ..checkpoint import ParsedModule
from ..files.folder import StoredModule
from ..files.names import is_norm, last_word
from ..files.wiring import WRITERS
from ..flaws import Comparison, Flaw
from ..weight import Weight
from .diagnosis import cause_of
from .expected.expectations import Expectations
from .match import Match, squares
from .methods.crushing import Crushing
from .methods.distance import Distance, measure
from .model import Original
from .plain import plain_comparisons
from .repairs import Repairs

_ASKED = 3
_SWITCHED_OFF = 1e-6


class Comparer:
    def __init__(self, original: Original, device: str) -> None:
        self._device = device
        self._original = original
        self._checkpoint = original.checkpoint
        self._expectations = Expectations(original, device)
        self._uses_gptq = cache(self._finds_gptq)
        self._crushing = Crushing(self._expectations)
        self._repairs = Repairs(self._expectations)

    def of(self, module: StoredModule, parsed: ParsedModule) -> Comparison:
        """For a stack: the expert that is furthest from its original, with the largest error of any."""
        if self._checkpoint.reader.rotations.holds_one(module.name):
            return Comparison()
        weights = [self._of_weight(weight) for weight in parsed.weights]
        plain = list(plain_comparisons(module, self._expectations))
        flaws = tuple(flaw for each in (*weights, *plain) for flaw in each.flaws)
        if self._checkpoint.folder.architecture.is_draft(module.name):  # Publishers add these from elsewhere.
            flaws = tuple(replace(one, verdict=Verdict.WARNING) if one.id == "no-original" else one for one in flaws)
        telling = weights or plain or [Comparison()]
        furthest = max(telling, key=lambda each: (bool(each.flaws), each.closeness.rank if each.closeness else -1))
        error = max((each.error for each in telling if each.error is not None), default=None)
        ratio = max((each.ratio for each in telling if each.ratio is not None), default=None)
        return replace(furthest, flaws=flaws, error=error, ratio=ratio)

    def _of_weight(self, weight: Weight) -> Comparison:
        source = self._expectations.source(weight)
        if source is None:
            return Comparison(flaws=(self._original.why_no_source(weight),))
        match = Match(weight, source, self._device)
        distance = self._measured(match)
        if distance.closeness and not source.is_exact and (flaw := self._crushing.flaw_of(match)):
            distance = replace(distance, closeness=None, flaw=flaw)
        if distance.closeness:
            detail = distance.detail if source.is_exact else f"{source.changes_in_words}; {distance.detail}"
            closeness = distance.closeness if source.is_exact else source.closeness
            return Comparison(closeness, detail, error=distance.error, ratio=distance.ratio)
        is_finite = math.isfinite(distance.error)
        if not is_finite and not all(math.isfinite(squares(source.unchanged.read(rows))) for rows in weight.runs()):
            return Comparison(flaws=(Flaw("no-original", "the original's weight holds NaN or Inf"),))
        flaw = cause_of(match, distance, self._repairs)
        if flaw.id == "unexplained-distance":
            return Comparison(Closeness.FAR, "does not match", (flaw,), distance.error, distance.ratio)
        return Comparison(Closeness.DAMAGED, flaw.id, (flaw,), distance.error, distance.ratio)

    def _finds_gptq(self) -> bool:
        """Whether most of a few weights, from all over the model, bear the mark of GPTQ or of tuned rounding."""
        names = [name for name, module in self._checkpoint.modules.items() if module.is_quantized]
        chosen = {names[len(names) * (2 * turn + 1) // (2 * _ASKED)] for turn in range(_ASKED)}
        explained = 0
        for weight in (each for name in chosen for each in self._checkpoint.matrices(name)[:1]):
            if isinstance(weight, Weight) and (source := self._expectations.source(weight)):
                distance = measure(Match(weight, source, self._device), (), uses_gptq=lambda: False)
                explained += distance.closeness is Closeness.CLOSE and distance.has_codes_off
        return 2 * explained > len(chosen)

    def _measured(self, match: Match) -> Distance:
        """GPTQ sets the columns to zero whose inputs it has never seen."""
        producers = self._checkpoint.reader.producers
        distance = measure(match, producers, self._uses_gptq)
        if distance.closeness:
            return distance
        idle = ~match.weight.values(match.sample.rows).any(dim=0)
        if idle.any():
            idle &= self._may_be_unseen(match.weight)
        idle_values = (match.weight.values(rows)[:, idle] for rows in match.weight.runs())
        if not 0 < idle.float().mean() < 0.5 or any(each.any() for each in idle_values):
            return distance
        without = measure(replace(match, source=replace(match.source, idle=idle)), producers, self._uses_gptq)
        return without if without.closeness is Closeness.CLOSE else distance

    def _may_be_unseen(self, weight: Weight) -> Tensor:
        """Any input after a ReLU, and elsewhere those that one of the original's norms has switched off."""
        setting = self._checkpoint.folder.architecture.setting
        follows_a_relu = "relu" in f"{setting('hidden_act')} {setting('dense_act_fn')}"
        unseen = torch.full(weight.shape[1:], follows_a_relu and bool(WRITERS.fullmatch(last_word(weight.module))))
        folder = self._original.folder
        for gain in map(folder.gain_of, filter(is_norm, folder.modules)):
            if gain is not None and gain.shape == unseen.shape:
                unseen |= gain.abs() < _SWITCHED_OFF * gain.abs().median()
        return unseen
