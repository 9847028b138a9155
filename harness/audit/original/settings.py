"""Whether the two configs describe the same model."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ....reports.model import Verdict
from ..architecture import LANGUAGE_SECTIONS, OTHER_WORDS
from ..flaws import Flaw, setting_named
from ..names import is_head
from .model import Original

_WITHOUT_EFFECT = re.compile(
    r"^_|dtype|version|^(quantization|compression|architectures|auto_map|model_type|use_cache|unsloth|transformers\.js)"
    r"|drop|^initializer|loss|^output_|^return_|pretraining_tp|label|tie_word_embeddings|pad_token_id|^task_specific"
    r"|(nextn|mtp).*(layers|modules)|_implementation|^gradient|_plan$|ngram_size$|^num_beam|^top_k$"
)
_CHANGES_THE_OUTPUT = re.compile(
    r"rope|rotary|eps|(^|_)act(_|$)|activation|_size|_dim|^n(um)?_.*(head|layer|expert|group)|experts_per|top_?k_|n_embd"
    r"|window|multiplier|scal(e|ar|ing)|softcap|norm|bias|layer_types|_rank|scoring|first_k_dense|swiglu|alibi|clip_qkv"
    r"|parallel_(residual|attn)|sparse_step"
)
_USUAL = {"rope_theta": 10000, "rope_type": "default", "partial_rotary_factor": 1, "hidden_act": "silu"}
"""What loaders take where a config is silent, in nearly every model."""
_SAME_FUNCTIONS = {
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "mrope": "default",
}
_WORDS = {other: word for word, others in OTHER_WORDS.items() for other in others} | {
    "type": "rope_type",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}


def changed_settings(original: Original) -> Iterator[tuple[str, Flaw]]:
    if not original.folder.config:
        text = "the original has no config.json, so the two models' settings were not compared"
        yield setting_named("all"), Flaw("no-original", text, Verdict.ERROR)
        return
    configs = original.folder.config.values, original.checkpoint.folder.config.values
    is_a_copy = configs[0].get("transformers_version") == configs[1].get("transformers_version")
    theirs, ours = map(_settings, configs)
    for key in dict.fromkeys([*theirs, *ours]):
        if flaw := _changed(key, theirs, ours, is_a_copy):
            yield setting_named(key), flaw
    if flaw := _tying(original):
        yield setting_named("tie_word_embeddings"), flaw


def _changed(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], is_a_copy: bool) -> Flaw | None:
    """A key that only one config has is mostly a default, which one release of transformers writes and another omits."""
    word = key.rpartition(".")[2]
    matters = _CHANGES_THE_OUTPUT.search(key)
    verdict = Verdict.WRONG if matters else Verdict.WARNING
    if key in theirs and key in ours:
        if _are_equal(theirs[key], ours[key]):
            return None
        return Flaw(
            "changed-setting", f"it is {_shown(ours[key])}, and the original's is {_shown(theirs[key])}", verdict
        )
    value = theirs.get(key, ours.get(key))
    if not matters or not value or _are_equal(value, _USUAL.get(word)):
        return None
    if key in ours:
        is_no_default = key == "rope_type" or (key in _USUAL and is_a_copy)
        return Flaw("changed-setting", f"it is {_shown(value)}, and the original has none") if is_no_default else None
    if _is_kept_elsewhere(key, theirs, ours):
        return None
    is_certain = word in ("rope_theta", "rope_type", "partial_rotary_factor", "num_key_value_heads", "hidden_act")
    text = f"it is missing, so loaders take their default, and the original's is {_shown(value)}"
    is_plain = key == word and re.search("eps|multiplier|softcap|scal|experts_per|topk|attention_heads", key)
    return Flaw("changed-setting", text, Verdict.WRONG if (is_certain and key == word) or is_plain else Verdict.WARNING)


def _is_kept_elsewhere(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """Whether the setting has only moved or been renamed, or has gone with its whole section."""
    section = key.rpartition(".")[0]
    if section.endswith("_config") and not any(each.startswith(section) for each in ours):
        return True
    if re.search("window_pattern|^num_.*layers$", key):  # Newer configs list the layers, or count them in two halves.
        return any(re.search("layer_types|encoder_layers", each) for each in ours)
    return any(_are_equal(value, theirs[key]) for each, value in ours.items() if each not in theirs)


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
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
    found = {}
    for key, value in values.items():
        word = key if key == "type" or _WORDS.get(key) in values else _WORDS.get(key, key)
        if _WITHOUT_EFFECT.search(key) or key in ("rope_scaling", "rope_parameters"):
            continue
        if isinstance(value, dict):
            found |= _settings(value, f"{prefix}{word}.")
        elif value is not None or word in ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping"):
            found[prefix + word] = _SAME_FUNCTIONS.get(value, value) if isinstance(value, str) else value
    return found


def _rope_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 gathers them in `rope_parameters`, for each type of layer where those differ."""
    found = {}
    for stated in (values.get("rope_parameters"), values.get("rope_scaling")):
        if not isinstance(stated, dict):
            continue
        if isinstance(local := stated.get("sliding_attention"), dict):
            found |= {f"local_{key}": value for key, value in local.items() if key != "rope_theta"}
            found["rope_local_base_freq"] = local.get("rope_theta")
        if isinstance(stated.get("full_attention"), dict):
            stated = stated["full_attention"]
        for key, value in stated.items():
            word = _WORDS.get(key, key)
            found[word if word in _USUAL else f"rope_{word}"] = value
    return found


def _tying(original: Original) -> Flaw | None:
    """A producer may untie the two, and then stores the head."""
    theirs, ours = original.folder, original.checkpoint.folder
    if ours.architecture.ties_embeddings and original.has_a_head_of_its_own:
        text = "it is true, so loaders take the embedding for the head, and the original has a head of its own"
        return Flaw("changed-setting", text)
    needs_a_head = ours.architecture.generates_text and not any(map(is_head, ours.modules))
    if needs_a_head and theirs.architecture.ties_embeddings and ours.architecture.ties_embeddings is False:
        return Flaw("changed-setting", "it is false, and the checkpoint has no head; the original's is true")
    return None


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)
    return one == other


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:60]}..."
