"""A config's settings, under one name for each, whichever release of transformers wrote it."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ...files.architecture import LANGUAGE_SECTIONS, OTHER_WORDS

_WITHOUT_EFFECT = re.compile(
    r"^_|dtype|version|^(quantization|compression|architectures|auto_map|model_type|use_cache|unsloth|transformers\.js)"
    r"|drop|^initializer|loss|^output_|^return_|pretraining_tp|label2id|num_labels|tie_word_embeddings|^task_specific"
    r"|(nextn|mtp).*(layers|modules)|_implementation|^gradient|_plan$|ngram_size$|^num_beam|^top_k$"
    r"|chunk_size_feed"
)
USUAL = {
    "rope_theta": 10000,
    "rope_type": "default",
    "local_rope_type": "default",
    "partial_rotary_factor": 1,
    "hidden_act": "silu",
    "is_causal": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
"""What loaders take where a config is silent, in nearly every model."""
_SAME_FUNCTIONS = {
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "mrope": "default",
}
_COUNTS_FROM_THE_PADDING = re.compile(r"roberta|camembert|longformer|^esm")
"""The models whose positions start after the number of that token."""
_MOST_LAYERS = 4096
_WORDS = {other: word for word, others in OTHER_WORDS.items() for other in others} | {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}


def settings_of(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By one name for each, with the language model's at the top, and without those that change nothing."""
    values = dict(config)
    for section in LANGUAGE_SECTIONS:
        if isinstance(values.get(section), dict):
            values |= values.pop(section)
    values |= _rope_settings(values)
    if values.get("use_sliding_window") is False:
        values |= {"sliding_window": None, "max_window_layers": None}
    if values.get("model_type") == "gemma" and values.get("hidden_act") == "gelu":  # Loaders correct this one.
        values["hidden_act"] = "gelu_pytorch_tanh"
    values = _worked_out(values) | values
    if not _COUNTS_FROM_THE_PADDING.search(str(values.get("model_type"))):
        values.pop("pad_token_id", None)
    for other, word in _WORDS.items():
        if other in values and (values.get(word) is None or are_equal(values[word], values[other])):
            values[word] = values.pop(other)
    found = {}
    for key, value in values.items():
        if _WITHOUT_EFFECT.search(key) or value == f"LABEL_{key}" or key in ("rope_scaling", "rope_parameters"):
            continue
        if isinstance(value, dict):
            found |= settings_of(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = _SAME_FUNCTIONS.get(value, value) if isinstance(value, str) else value
    return found


def _worked_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers derives from other settings, unless the config states it."""
    found: dict[str, Any] = {}
    if isinstance(kind := values.get("feed_forward_proj"), str):
        function = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        found |= {"dense_act_fn": function, "is_gated_act": kind.startswith("gated-")}
    if values.get("model_type") == "t5":
        found["scale_decoder_outputs"] = values.get("tie_word_embeddings") is not False
    period, layers = values.get("sliding_window_pattern"), values.get("num_hidden_layers")
    if type(period) is int and type(layers) is int and period > 0 and layers <= _MOST_LAYERS:
        numbers = range(1, layers + 1)
        found["layer_types"] = ["sliding_attention" if each % period else "full_attention" for each in numbers]
    return found


def _rope_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 gathers them in `rope_parameters`, by type of layer, and lets `rope_scaling` replace that."""
    stated = values.get("rope_scaling") or values.get("rope_parameters")
    if not isinstance(stated, dict):
        return {}
    found = {}
    if isinstance(local := stated.get("sliding_attention"), dict):
        found |= {f"local_{key}": value for key, value in local.items() if key != "rope_theta"}
        found["rope_local_base_freq"] = local.get("rope_theta")
    if isinstance(stated.get("full_attention"), dict):
        stated = stated["full_attention"]
    for key, value in stated.items():
        word = "rope_type" if key == "type" else key
        found[word if word in USUAL else f"rope_{word}"] = value
    return found


def are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return one == other


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if len(text) <= 60 else f"{text[:60]}..."
