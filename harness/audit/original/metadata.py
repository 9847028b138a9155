"""Whether a GGUF file's metadata describes the same model as the original's metadata, or as its config."""

from collections.abc import Iterator, Mapping
from typing import Any

from ....reports.model import Verdict
from ..flaws import Flaw, setting_named
from ..gguf.architectures import SETTINGS
from ..gguf.model import GgufModel
from .model import Original
from .settings import are_equal, settings_of, shown

_IF_ABSENT = {"rope.freq_base": 10000, "rope.freq_base_swa": 10000, "rope.scaling.type": "none"}
"""What llama.cpp takes."""
_WORKED_OUT = ("expert_feed_forward_length", "expert_group_count", "expert_group_used_count", "nextn_predict_layers")
"""These may be absent, as the shapes of the tensors say the same or older converters did not write them."""
_OTHER_WORDS = {"layer_norm_eps": "layer_norm_epsilon", "logit_scale": "logits_scaling"}
_SCALINGS = ("linear", "yarn")
"""The others are tensors, or have no effect in llama.cpp."""


def changed_metadata(model: GgufModel, original: Original) -> Iterator[tuple[str, Flaw]]:
    ours = _completed(model)
    if isinstance(original.folder, GgufModel):
        theirs = _completed(original.folder)
        theirs |= dict.fromkeys(ours.keys() - theirs.keys())
    else:
        theirs = _as_converted(model, settings_of(original.folder.config.values), original)
    for key, value in theirs.items():
        if are_equal(ours.get(key), value) or (key not in ours and (key in _WORKED_OUT or not value)):
            continue
        fact = f"it is {shown(model.settings[key])}" if key in model.settings else "it is missing"
        text = f"{fact}, and the original {'has none' if value is None else f'has {shown(value)}'}"
        verdict = Verdict.WARNING if key == "context_length" else Verdict.WRONG
        yield setting_named(key), Flaw("changed-setting", text, verdict)


def _completed(model: GgufModel) -> dict[str, Any]:
    heads, width = model.settings.get("attention.head_count"), model.settings.get("embedding_length")
    implied = {"attention.head_count_kv": heads}
    if type(heads) is int and type(width) is int and heads:
        implied["attention.key_length"] = width // heads
    return _IF_ABSENT | implied | model.settings


def _as_converted(model: GgufModel, config: Mapping[str, Any], original: Original) -> dict[str, Any]:
    """The values that the original's config gives to GGUF's keys."""
    architecture = original.folder.architecture
    config = {word: config.get(other) for word, other in _OTHER_WORDS.items()} | dict(config)
    found: dict[str, Any] = {key: config[word] for key, word in SETTINGS.items() if config.get(word) is not None}
    found["rope.scaling.type"] = config["rope_type"] if config.get("rope_type") in _SCALINGS else "none"
    if model.settings.get("rope.scaling.type") == "longrope":
        found["rope.scaling.type"] = "longrope" if config.get("rope_long_factor") else "none"
    if found["rope.scaling.type"] not in _SCALINGS:
        found.pop("rope.scaling.factor", None)
    if not model.conversion.has_a_window:
        found.pop("attention.sliding_window", None)
    if "block_count" in found:
        found["block_count"] += model.architecture.draft_layers
    found.pop("nextn_predict_layers", None)
    if architecture.size("kv_lora_rank"):  # The converter describes the one latent head that the cache holds.
        found.pop("attention.head_count_kv", None)
        found.pop("attention.key_length", None)
    else:
        found["attention.key_length"] = architecture.head_dim
        found["rope.dimension_count"] = int(architecture.head_dim * (config.get("partial_rotary_factor") or 1))
    if "rope.dimension_count" not in model.settings and found.get("rope.dimension_count") == architecture.head_dim:
        del found["rope.dimension_count"]
    return found
