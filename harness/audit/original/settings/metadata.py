"""Whether a GGUF file's metadata describes the same model as the original's metadata, or as its config."""

from collections.abc import Iterator, Mapping
from typing import Any

from .....reports.model import Verdict
from ...flaws import Flaw, setting_named
from ...gguf.architectures import SETTINGS
from ...gguf.model import GgufModel
from ..model import Original
from .tokenizers import changed_tokenizer
from .words import are_equal, settings_of, shown

_IF_ABSENT = {
    "rope.freq_base": 10000,
    "rope.freq_base_swa": 10000,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.finetuned": True,
    "attention.causal": True,
}
"""What llama.cpp takes."""
_WITHOUT_A_DEFAULT = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale", "rope.scaling.alpha")
_WITHOUT_A_DEFAULT += ("expert_weights_scale", "attn_logit_softcapping", "final_logit_softcapping")
"""Each changes the output by being there."""
_WORKED_OUT = ("expert_feed_forward_length", "expert_group_count", "expert_group_used_count", "nextn_predict_layers")
"""These may be absent, as the shapes of the tensors say the same or older converters did not write them."""
_OTHER_WORDS = {"layer_norm_eps": "layer_norm_epsilon", "logit_scale": "logits_scaling"}
_SCALINGS = ("linear", "yarn")
"""The others are tensors, or have no effect in llama.cpp."""


def changed_metadata(model: GgufModel, original: Original) -> Iterator[tuple[str, Flaw]]:
    source = original.folder
    yield from changed_tokenizer(model, source if isinstance(source, GgufModel) else source.path)
    ours = _completed(model)
    if isinstance(source, GgufModel):
        theirs = _completed(source)
        theirs |= dict.fromkeys(ours.keys() - theirs.keys())
    else:
        theirs = _as_converted(model, settings_of(source.config.values), original)
    for key, value in theirs.items():
        if are_equal(ours.get(key), value) or (key not in ours and (key in _WORKED_OUT or not value)):
            continue
        fact = f"it is {shown(ours[key])}" if key in model.settings else "it is missing"
        fact += f", so llama.cpp takes {shown(ours[key])}" if key in ours and key not in model.settings else ""
        text = f"{fact}, and the original {'has none' if value is None else f'has {shown(value)}'}"
        verdict = Verdict.WARNING if key == "context_length" else Verdict.WRONG
        yield setting_named(key), Flaw("changed-setting", text, verdict)


def _completed(model: GgufModel) -> dict[str, Any]:
    heads, width = model.settings.get("attention.head_count"), model.settings.get("embedding_length")
    implied = {"attention.head_count_kv": heads}
    if type(heads) is int and type(width) is int and heads:
        implied["attention.key_length"] = width // heads
    factor = model.settings.get("rope.scaling.factor", model.settings.get("rope.scale_linear")) or 1
    scaling = model.settings.get("rope.scaling.type", "none" if factor == 1 else "linear")
    rope = {"rope.scaling.type": scaling, "rope.scaling.factor": 1 if scaling == "none" else factor}
    return _IF_ABSENT | implied | model.settings | rope


def _as_converted(model: GgufModel, config: Mapping[str, Any], original: Original) -> dict[str, Any]:
    """The values that the original's config gives to GGUF's keys."""
    architecture = original.folder.architecture
    config = {word: config.get(other) for word, other in _OTHER_WORDS.items()} | dict(config)
    found: dict[str, Any] = {key: config[word] for key, word in SETTINGS.items() if config.get(word) is not None}
    found["rope.scaling.type"] = config["rope_type"] if config.get("rope_type") in _SCALINGS else "none"
    if model.settings.get("rope.scaling.type") == "longrope":
        found["rope.scaling.type"] = "longrope" if config.get("rope_long_factor") else "none"
    if found["rope.scaling.type"] not in _SCALINGS:
        found["rope.scaling.factor"] = 1
    if not config.get("rope_long_factor"):
        found["rope.scaling.attn_factor"] = 1
    if found["rope.scaling.type"] == "yarn" and (length := config.get("rope_original_max_position_embeddings")):
        found["rope.scaling.original_context_length"] = length
    found["attention.causal"] = config.get("is_causal") is not False and not config.get("use_bidirectional_attention")
    found = dict.fromkeys(key for key in _WITHOUT_A_DEFAULT if model.settings.get(key)) | found
    if model.architecture_name.startswith("granite"):  # There this key says whether RoPE is applied at all.
        found["rope.scaling.finetuned"] = True
        found["expert_shared_feed_forward_length"] = config.get("shared_intermediate_size")
    if model.architecture.size("n_group") > 1:
        found.setdefault("expert_group_count", None)
    if not model.conversion.has_a_window:
        found.pop("attention.sliding_window", None)
    if "block_count" in found:
        found["block_count"] += model.architecture.draft_layers
    found.pop("nextn_predict_layers", None)
    if architecture.size("kv_lora_rank"):  # The converter describes the one latent head that the cache holds.
        found.pop("attention.head_count_kv", None)
        found.pop("attention.key_length", None)
    elif "rope.dimension_count" in model.settings or config.get("partial_rotary_factor", 1) != 1:
        found["rope.dimension_count"] = int(model.architecture.head_dim * (config.get("partial_rotary_factor") or 1))
    return found
