"""Whether the modules that loaders take for quantized are those that are."""

import re
from collections.abc import Callable, Iterator

from ...reports.model import Verdict
from .files.folder import StoredModule
from .files.names import (
    common_name,
    fused_with,
    is_head,
    is_of_the_language_model,
    is_router,
    last_word,
    layer_and_kind,
    parent_of,
    split_expert,
)
from .files.tensors import FLOATS
from .flaws import Flaw
from .formats.base import Reader
from .weight import WeightFormat

_PLAIN_NAME = re.compile(r"[\w.]+")
_NO_LINEAR_LAYER = re.compile(r"emb|norm|conv|^w[tp]e$|^shared$|^ln|attention_bias$|token|query_feat|position", re.I)
_PROJECTION = re.compile(
    r"(self_attn|attn|attention|self_attention)\.([qkvo]|qkv|q_[ab]|kv_b|out)_proj"
    r"|(self_attn|attention|self_attention)\.(kv_a_proj_with_mqa|query_key_value|dense|w[qkvo])"
    r"|(mlp|feed_forward)\.(experts\.\*\.|shared_experts?\.)?((gate|up|down|gate_up)_proj|dense_(h_to_4h|4h_to_h)|fc[12])"
)
"""In a language model's layer, every loader builds these as linear layers."""
_ALWAYS_FUSED = re.compile(
    r"self_attn\.[qkv]_proj|self_attn\.(q_a_proj|kv_a_proj_with_mqa)|.*\.(gate|up)_proj|.*in_proj_.*"
)


class Exclusions:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._folder = reader.folder
        self._quantized_kinds = {_kind_of(name) for name, module in self._folder.modules.items() if module.is_quantized}
        self._expressions = {
            place: [pattern for pattern in patterns if not _PLAIN_NAME.fullmatch(pattern)]
            for place, patterns in reader.exclusions.items()
        }
        self._quantized_experts: set[str] = set()
        for name, module in self._folder.modules.items():
            if (found := split_expert(name)) and module.is_quantized and _is_a_projection(name):
                self._quantized_experts.add(found[0])

    def flaws_of_quantized(self, module: StoredModule, format: WeightFormat | None) -> Iterator[Flaw]:
        if format is None:
            yield self._reader.without_a_format()
        for place in self._reader.exclusions:
            if pattern := self._match(place, module.name, self._reader.excludes):
                yield Flaw("excluded-yet-quantized", f"it is quantized, although {place} has {pattern}")
            elif pattern := self._match(place, module.name, self._reader.vllm_excludes):
                reason = f"{pattern} in {place} is part of its name"
                yield Flaw("ambiguous-exclusion", f"it is quantized, and vLLM takes it for excluded, since {reason}")
        for other in self._fused_with(module):
            theirs = self._reader.format_of(other) if other.is_quantized else None
            if format and theirs and format.recipe != theirs.recipe:
                text = f"it is {format.label} and {last_word(other.name)} is {theirs.label}"
                yield Flaw("partly-quantized-group", f"{text}; vLLM fuses them, and needs one scheme for both")

    def flaws_of_plain(self, module: StoredModule) -> Iterator[Flaw]:
        weight = module.tensors.get("weight")
        if not weight or weight.dtype not in FLOATS or self._reader.rotations.holds_one(module.name):
            return
        format = self._reader.format_of(module)
        if format and (verdict := self._if_targeted(module)) and (silence := self._silence_on(module.name)):
            text = f"its weight is {weight.dtype}, and {silence} {format.label}"
            if verdict is Verdict.WARNING:
                text += ", if they build it as a linear layer"
            yield Flaw("targeted-yet-unquantized", text, verdict)
        elif quantized := self._quantized_companion(module):
            text = f"it is not quantized, and {quantized}; vLLM fuses them, and needs one scheme for all"
            yield Flaw("partly-quantized-group", text)

    def _silence_on(self, name: str) -> str | None:
        """In words, which loader finds no exclusion for it."""
        for place in self._reader.exclusions:
            by_vllm, by_others = (
                any(self._match(place, each, matches) for each in self._reader.names_for(name))
                for matches in (self._reader.vllm_excludes, self._reader.excludes)
            )
            if by_vllm:
                continue
            if by_others:
                return f"{place} lacks its whole name, which is all that vLLM matches, so vLLM expects"
            return f"{place} does not exclude it, so loaders expect"
        return None if self._reader.exclusions else "the config does not exclude it, so loaders expect"

    def _match(self, place: str, name: str, matches: Callable[[str, str], bool]) -> str | None:
        """A list may hold thousands of plain names, and such a one can match only as a part of the module's."""
        likely = [pattern for pattern in self._reader.exclusions[place] if pattern in name] + self._expressions[place]
        return next((pattern for pattern in likely if matches(pattern, name)), None)

    def _if_targeted(self, module: StoredModule) -> Verdict | None:
        """How bad it is if nothing excludes it. A file does not say which modules are linear layers, so names must."""
        name = module.name
        if module.has_weight_scales or _kind_of(name) in self._quantized_kinds or self._reader.demands(name):
            return Verdict.WRONG
        is_linear = len(module.tensors["weight"].shape) == 2 and not _NO_LINEAR_LAYER.search(last_word(name))
        # Servers build routers and towers for images without the quantization config, and load drafts only if asked.
        is_spared = is_router(name) or not is_of_the_language_model(name) or self._folder.architecture.is_draft(name)
        if not is_linear or self._folder.architecture.stores_transposed(name):
            return None
        if is_spared:
            return Verdict.WARNING if self._reader.may_convert(name) else None
        if _is_a_projection(name):
            return Verdict.WRONG if self._reader.quantizes_experts or not split_expert(name) else None
        if not self._reader.lists_every_exclusion:
            return None
        return Verdict.WRONG if last_word(name) == "lm_head" and is_head(name) else Verdict.WARNING

    def _quantized_companion(self, module: StoredModule) -> str | None:
        if other := next((each for each in self._fused_with(module) if each.is_quantized), None):
            return f"{last_word(other.name)} is"
        found = split_expert(module.name) if self._reader.is_served_fused else None
        if found and found[0] in self._quantized_experts and _is_a_projection(module.name):
            return "other weights of its layer's experts are"
        return None

    def _fused_with(self, module: StoredModule) -> list[StoredModule]:
        is_fused = _ALWAYS_FUSED.fullmatch(layer_and_kind(common_name(module.name))[1])
        if not (is_fused and self._reader.is_served_fused and is_of_the_language_model(module.name)):
            return []
        return [self._folder.modules[name] for name in fused_with(module.name) if name in self._folder.modules]


def _is_a_projection(name: str) -> bool:
    layer, kind = layer_and_kind(common_name(name))
    return bool(layer and _PROJECTION.fullmatch(kind))


def _kind_of(name: str) -> tuple[str, str]:
    """With its list of layers, since a vision tower's modules may have the language model's names."""
    layer, kind = layer_and_kind(name)
    return parent_of(layer), kind
