"""What shows only beside a module's siblings: its fused group, its fellow experts, the same module of other layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

from ....backends.spec.formats import E4M3
from ....reports.model import Verdict
from ..checkpoint import CACHE_SCALES, Checkpoint, ParsedModule
from ..files.folder import StoredModule
from ..files.names import fused_with, last_word, layer_and_kind, split_expert
from ..flaws import Flaw
from .codes_and_scales import read_values

_LOWEST_PEAK = 224
"""Four-over-six may stop at 256, and a rounded global scale one step below."""


class Siblings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._kin: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._sizes: Counter[tuple[str, str]] = Counter()
        for module in checkpoint.modules.values():
            self._kin[_kin_of(module)].update(module.tensors.keys())
            self._sizes[_kin_of(module)] += 1
        self._shared_peak = cache(self._peak_under)

    def flaws(self, module: StoredModule, parsed: ParsedModule, peak: float) -> Iterator[Flaw]:
        """`peak` is the module's largest block scale."""
        yield from self._lacking(module, parsed)
        if parsed.weights and (scale := parsed.weights[0].second_level) is not None:
            if self._checkpoint.reader.is_served_fused:
                yield from self._unequal(module, parsed)
            layer = layer_and_kind(module.name)[0]
            if 0 < peak < _LOWEST_PEAK and (shared := self._shared_peak(layer, scale)) < _LOWEST_PEAK:
                text = f"the block scales under its global scale peak at {shared:g}, and not near {E4M3.largest:g}"
                yield Flaw("low-scales", text, Verdict.WARNING)

    def _lacking(self, module: StoredModule, parsed: ParsedModule) -> Iterator[Flaw]:
        kin = _kin_of(module)
        usual = [role for role, number in self._kin[kin].items() if 2 * number >= self._sizes[kin]]
        for role in (role for role in usual if role not in module.tensors):
            if role in CACHE_SCALES:
                yield Flaw("missing-input-scale", f"it has no {role}, which other layers have", Verdict.WARNING)
            elif split_expert(module.name) and parsed.weights and self._is_like_its_kin(module, parsed, role):
                text = f"it has no {role}, which the other experts have"
                yield Flaw("missing-input-scale", text) if "input" in role else Flaw("missing-tensor", text)

    def _is_like_its_kin(self, module: StoredModule, parsed: ParsedModule, role: str) -> bool:
        """Whether an expert that has the role has the same format."""
        layer = self._checkpoint.layers[layer_and_kind(module.name)[0]]
        other = next(each for each in layer if role in each.tensors and _kin_of(each) == _kin_of(module))
        return self._checkpoint.read(other).format == parsed.format

    def _unequal(self, module: StoredModule, parsed: ParsedModule) -> Iterator[Flaw]:
        for other in filter(None, map(self._checkpoint.modules.get, fused_with(module.name))):
            for ours, theirs in zip(parsed.weights, self._checkpoint.read(other).weights, strict=False):
                if theirs.second_level is None or ours.second_level is None:
                    break
                low, high = sorted((ours.second_level, theirs.second_level))
                if 0 < low < high:
                    text = (
                        f"{ours.subject} global scale is {ours.second_level:.7g}, and that of "
                        f"{last_word(other.name)} is {theirs.second_level:.7g}; a server that fuses them under one "
                        f"scale is off by {high / low:.4g}x"
                    )
                    yield Flaw("unequal-global-scales", text, Verdict.WARNING)
                    return

    def _peak_under(self, layer: str, scale: float) -> float:
        """Over the weights of a layer that have this global scale."""
        modules = map(self._checkpoint.read, self._checkpoint.layers[layer])
        sharing = (weight for each in modules for weight in each.weights if weight.second_level == scale)
        return max((read_values(weight).peak for weight in sharing), default=E4M3.largest)


def _kin_of(module: StoredModule) -> tuple[str, str]:
    """An expert's kin are in its own layer."""
    layer, kind = layer_and_kind(module.name)
    return layer if split_expert(module.name) else "", kind
