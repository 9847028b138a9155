"""The traces that smoothing leaves around a weight, which tell it from wrong scales."""

from functools import cache

from .factors import smoothed_difference
from .folder import Module
from .names import last_word, layer_and_kind
from .original import Original
from .pairs import best_pair, error_of, plain_difference

# The rows of the first can take factors from the columns of the second, with no norm between them.
_PARTNERS = (
    ("v_proj", "o_proj"),
    ("qkv_proj", "o_proj"),
    ("up_proj", "down_proj"),
    ("w3", "w2"),
    ("fc1", "fc2"),
    ("gate_up_proj", "down_proj"),
)
_MOST_TRIED = 16


class Smoothing:
    def __init__(self, original: Original) -> None:
        self._original = original
        self._checkpoint = original.checkpoint
        self._shows_in = cache(self._find_traces)
        self._is_rescaled = cache(self._try_factors)

    def shows_in_layer_of(self, name: str) -> bool:
        """Whether a norm or a bias has changed, or a module scales its own input."""
        return self._shows_in(layer_and_kind(name)[0])

    def rescales_layer_of(self, name: str) -> bool:
        modules = [each for each in self._checkpoint.layers[layer_and_kind(name)[0]] if each.is_quantized]
        return any(self._is_rescaled(each.name) for each in modules[:: len(modules) // _MOST_TRIED + 1])

    def rescales_partner_of(self, name: str) -> bool:
        word = last_word(name)
        others = [other for pair in _PARTNERS if word in pair for other in pair if other != word]
        return any(self._is_rescaled(name.removesuffix(word) + other) for other in others)

    def _find_traces(self, layer: str) -> bool:
        modules = self._checkpoint.layers[layer]
        return any("pre_quant_scale" in module.tensors or self._has_a_changed_vector(module) for module in modules)

    def _has_a_changed_vector(self, module: Module) -> bool:
        theirs = self._original.module(module.name)
        pairs = ((ours, theirs and theirs.tensors.get(role)) for role, ours in module.tensors.items())
        return any(
            other and len(ours.shape) == 1 and ours.shape == other.shape and plain_difference(ours, other)
            for ours, other in pairs
        )

    def _try_factors(self, name: str) -> bool:
        module = self._checkpoint.modules.get(name)
        weights = self._checkpoint.read(module).weights if module else ()
        pair = best_pair(weights[0], self._original) if weights else None
        return bool(pair and error_of([pair.sample], smoothed_difference) < min(0.9 * pair.sample_error, pair.close))
