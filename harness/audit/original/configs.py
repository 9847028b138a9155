"""Whether the two configs describe the same model."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ....reports.model import Verdict
from ..files.architecture import LANGUAGE_SECTIONS, OTHER_WORDS
from ..files.names import is_embedding, is_head
from ..flaws import Flaw, setting_named
from .model import Original

_WITHOUT_EFFECT = re.compile(
    r"^_|dtype|version|^(quantization|compression|architectures|auto_map|model_type|use_cache|unsloth|transformers\.js)"
    r"|drop|^initializer|loss|^output_|^return_|pretraining_tp|label|tie_word_embeddings|pad_token_id|^task_specific"
    r"|(nextn|mtp).*(layers|modules)|_implementation|^gradient|_plan$|ngram_size$|^num_beam|^top_k$"
)
_CHANGES_THE_OUTPUT = re.compile(
    r"rope|rotary|eps|(^|_)act(_|$)|activation|_size|_dim|^n(um)?_.*(head|layer|expert|group)|experts_per|top_?k_"
    r"|n_embd|window|multiplier|scal(e|ar|ing)|softcap|norm|bias|layer_types|_rank|scoring|first_k_dense|swiglu|alibi|clip_qkv"
    r"|parallel_(residual|attn)|sparse_step|is_causal|bidirectional|is_decoder"
)
_FILLED_IN = re.compile(
    r"head_dim|num_key_value_heads|layer_types|n_inner|intermediate_size|hidden_act|token_id|_pattern"
)
"""Where these are null or absent, transformers works them out from other settings and writes them down."""
_SELDOM_A_DEFAULT = re.compile(r"\w*(eps|multiplier|softcap|scal|experts_per|topk|_heads)\w*")
_USUAL = {
    "rope_theta": 10000,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "hidden_act": "silu",
    "is_causal": True,
}
"""What loaders take where a config is silent, in nearly every model."""
_SAME_FUNCTIONS = {
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "mrope": "default",
}
_WORDS = {other: word for word, others in OTHER_WORDS.items() for other in others} | {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}


def changed_settings(original: Original) -> Iterator[tuple[str, Flaw]]:
    if not original.folder.config.path.exists():
        text = "the original has no config.json, so the two models' settings were not compared"
        yield setting_named("all"), Flaw("no-original", text, Verdict.ERROR)
        return
    theirs, ours = (_settings(folder.config.values) for folder in (original.folder, original.checkpoint.folder))
    flaws: dict[str, Flaw | None] = {}
    for key in theirs | ours:
        if key not in ours:
            flaws[key] = _dropped(key, theirs, ours, _is_a_copy(original))
        elif key not in theirs:
            flaws[key] = _added(key, ours[key], _is_a_copy(original))
        else:
            flaws[key] = _changed(key, theirs[key], ours[key])
    flaws |= {"architectures": _class(original), "tie_word_embeddings": _tying(original)}
    yield from ((setting_named(key), flaw) for key, flaw in flaws.items() if flaw)


def _changed(key: str, theirs: Any, ours: Any) -> Flaw | None:
    may_be_filled_in = theirs is None or (ours is None and "key_value" not in key)
    if _are_equal(theirs, ours) or not (theirs or ours) or (may_be_filled_in and _FILLED_IN.search(key)):
        return None
    verdict = Verdict.WRONG if _CHANGES_THE_OUTPUT.search(key) else Verdict.WARNING
    return Flaw("changed-setting", f"it is {_shown(ours)}, and the original's is {_shown(theirs)}", verdict)


def _added(key: str, value: Any, is_a_copy: bool) -> Flaw | None:
    """Most are defaults, which one release of transformers writes and another omits."""
    if key in _USUAL:
        is_changed = not _are_equal(value, _USUAL[key]) and (is_a_copy or key in ("rope_type", "is_causal"))
    else:
        is_changed = is_a_copy and _CHANGES_THE_OUTPUT.search(key) and not _FILLED_IN.search(key) and value
    if value is None or not is_changed:
        return None
    return Flaw("changed-setting", f"it is {_shown(value)}, and the original has none")


def _dropped(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], is_a_copy: bool) -> Flaw | None:
    value = theirs[key]
    is_usual = _are_equal(value, _USUAL.get(key.rpartition(".")[2]))
    if not _CHANGES_THE_OUTPUT.search(key) or not value or is_usual or _is_kept_elsewhere(key, theirs, ours):
        return None
    is_certain = is_a_copy or key in _USUAL or _SELDOM_A_DEFAULT.fullmatch(key)
    text = f"it is missing, so loaders take their default, and the original's is {_shown(value)}"
    return Flaw("changed-setting", text, Verdict.WRONG if is_certain else Verdict.WARNING)


def _is_kept_elsewhere(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """Whether the setting has only moved or been renamed, or has gone with its whole section."""
    section = key.rpartition(".")[0]
    if section.endswith("_config") and not any(each.startswith(section) for each in ours):
        return True
    if key == "head_dim":  # Most models then divide the hidden size among the heads.
        heads = ours.get("num_attention_heads")
        return type(heads) is int and ours.get("hidden_size") == theirs[key] * heads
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
    for other, word in _WORDS.items():
        if other in values and (values.get(word) is None or _are_equal(values[word], values[other])):
            values[word] = values.pop(other)
    found = {}
    for key, value in values.items():
        if _WITHOUT_EFFECT.search(key) or key in ("rope_scaling", "rope_parameters"):
            continue
        if isinstance(value, dict):
            found |= _settings(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = _SAME_FUNCTIONS.get(value, value) if isinstance(value, str) else value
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
            word = "rope_type" if key == "type" else key
            found[word if word in _USUAL else f"rope_{word}"] = value
    return found


def _class(original: Original) -> Flaw | None:
    """vLLM chooses a model's code by its class. A producer may save another head of the same model."""
    classes = [folder.config.values.get("architectures") for folder in (original.folder, original.checkpoint.folder)]
    if not all(isinstance(each, list) and each for each in classes):
        return None
    families = [re.split("For|With|LMHead|Model|Encoder", str(each[0]))[0].lower() for each in classes if each]
    shorter, longer = sorted(families, key=len)
    if longer.startswith(shorter):
        return None
    return Flaw("changed-setting", f"it is {_shown(classes[1])}, and the original's is {_shown(classes[0])}")


def _tying(original: Original) -> Flaw | None:
    """A producer may untie them, and then stores each."""
    theirs, ours = original.folder.architecture, original.checkpoint.folder.architecture
    names = original.checkpoint.modules
    if ours.ties_embeddings and original.has_a_head_of_its_own:
        text = "it is true, so loaders take the embedding for the head, and the original has a head of its own"
        return Flaw("changed-setting", text)
    is_dropped = ours.ties_embeddings is None and theirs.ties_embeddings and _is_a_copy(original)
    if not is_dropped and (ours.ties_embeddings is not False or theirs.ties_embeddings is False):
        return None
    if original.has_a_head_of_its_own:
        return None
    if ours.generates_text and not any(map(is_head, names)):
        text = "the original ties its head to the embedding; the checkpoint does not, and has no head"
        return Flaw("changed-setting", text)
    shares_by_its_config = ours.setting("is_encoder_decoder") and "t5" not in ours.model_type
    if shares_by_its_config and any(map(is_embedding, names)) and sum("embed_tokens" in name for name in names) < 2:
        text = "the original's encoder and decoder share an embedding"
        return Flaw("changed-setting", f"{text}; the checkpoint's do not, and one of them has none")
    return None


def _is_a_copy(original: Original) -> bool:
    """Whether one release of transformers wrote both configs, so that each key of one should be in the other."""
    key = "transformers_version"
    return original.folder.config.values.get(key) == original.checkpoint.folder.config.values.get(key)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)
    return one == other


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:60]}..."
