"""How large a weight is, by itself and beside the same weight of the other layers."""

from collections import defaultdict
from functools import cache

from torch import Tensor

from ...checkpoint import Checkpoint
from ...files.names import layer_and_kind, without_numbers
from ...flaws import Flaw
from .sample import RowSample

_UNSCALED = 2
"""Codes of 4 bits have an RMS near 3."""
_HUGE = 50
_FAR_LARGER = 8
_FEWEST_KIN = 5


class Sizes:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._kin: dict[str, list[str]] = defaultdict(list)
        for name in sorted(checkpoint.modules):
            if layer_and_kind(name)[0] and checkpoint.modules[name].is_quantized:
                self._kin[without_numbers(name)].append(name)
        self._size = cache(self._size_of)
        self._effect = cache(self._effect_of)

    def unscaled(self, sample: RowSample) -> Flaw | None:
        """An embedding may be larger."""
        weight = sample.weight
        if not layer_and_kind(weight.module)[0]:
            return None
        size = float(self._columns(sample).median())
        if size > _UNSCALED and sample.scales.numel() > 1 and (sample.scales * weight.tensor_scale == 1).all():
            text = f"scales are all 1, as if they were never set, so that the RMS of its usual column is {size:.3g}"
        elif size > _HUGE:
            text = f"usual column has an RMS of {size:.3g}, far beyond any trained weight's, as if a scale were lost"
        else:
            return None
        return Flaw("implausible-scale", f"{weight.subject} {text}")

    def outsized(self, sample: RowSample) -> Flaw | None:
        """Smoothing moves factors between modules, so it must be as large with the norm and its partner counted in."""
        weight = sample.weight
        size = float(self._columns(sample).median())
        family = self._kin.get(without_numbers(weight.module), ())
        kin = []
        for name in family:
            if name != weight.module and self._checkpoint.shape_of(name) == weight.shape:
                if size <= _FAR_LARGER * self._size(name):
                    return None
                kin.append(name)
        if len(kin) < _FEWEST_KIN or not all(map(self._size, kin)):
            return None
        if self._effect(weight.module) <= _FAR_LARGER * max(map(self._effect, kin)):
            return None
        text = f"values are {size / max(map(self._size, kin)):.0f} times those of the largest of its {len(kin):,} kin"
        return Flaw("implausible-scale", f"{weight.subject} {text} in other layers, and no other tensor cancels that")

    def _size_of(self, name: str) -> float:
        return max((float(self._columns(sample).median()) for sample in self._samples(name)), default=0.0)

    def _effect_of(self, name: str) -> float:
        link = self._checkpoint.wiring.link_of(name)
        effect = 1.0
        for each in (link.writer, link.reader) if link else (name,):
            norm = self._checkpoint.wiring.norm_before(each)
            gain = self._checkpoint.folder.gain_of(norm) if norm else None
            effect *= self._size(each) * (1.0 if gain is None else float(gain.abs().median()))
        return effect

    def _samples(self, name: str) -> list[RowSample]:
        """Of a stack, a few experts."""
        weights = self._checkpoint.read(self._checkpoint.modules[name]).weights
        return [RowSample.of(weight) for weight in weights[:: max(len(weights) // 4, 1)]]

    def _columns(self, sample: RowSample) -> Tensor:
        found = self._checkpoint.reader.input_factors(sample.weight.module)
        sizes = sample.column_sizes
        return sizes * found.factors.abs() if found and len(found.factors) == len(sizes) else sizes
