"""Whether the two configs describe the same model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from .....reports.model import Verdict
from ...files.names import is_embedding, is_head, last_word
from ...flaws import Flaw, setting_named
from ..model import Original
from .defaults import defaults_of
from .words import USUAL, are_equal, settings_of, shown

HARMLESS = re.compile(
    r"(bos|eos|sep|cls|unk|mask|bod)_token|max_(position|seq|length|new|window|target|source)|(seq|ctx|sequence)_?len|^n_(ctx|positions)"
    r"|temperature$|top_p|typical_p|do_sample|penalty|early_stopping|suppress|forced_|min_length|bad_words|num_return|_invalid"
    r"|problem_type|finetuning|^mask_|spec_augment|^init|jitter|summary_|cache|flash|torchscript|bfloat|keys_to_ignore"
    r"|name$|path$|_class$|^prefix$|is_encoder_decoder|tie_encoder|pruned_heads|diffusers"
)
"""Of the last word of a key. They bound a text's length, or serve sampling, training or the tools. Others count."""
_NAMED_LIKE_A_COMPUTATION = re.compile(
    r"rope|rotary|eps|(^|_)act(_|$)|activation|_size|_dim|^n(um)?_.*(head|layer|expert|group)|experts_per|top_?k_"
    r"|n_embd|window|multiplier|scal(e|ar|ing)|softcap|norm|bias|layer_types|_rank|scoring|first_k_dense|swiglu|alibi|clip_qkv"
    r"|parallel_(residual|attn)|sparse_step|is_causal|bidirectional|is_decoder|id2label|position_embedding_type"
    r"|relative_attention|cross_attention$|feed_forward_proj|(pad|decoder_start)_token_id"
)
"""For a setting that only one config states, and whose default is not known."""
FILLED_IN = re.compile(
    r"head_dim|num_key_value_heads|layer_types|n_inner|intermediate_size|hidden_act|(?<!pad_)token_id|_pattern"
)
"""Where these are null or absent, transformers works them out from other settings and writes them down."""
_COUNT = re.compile(r"num_|(hidden|vocab|intermediate)_size|head_dim")
_USUAL_IN_ALL = ("rope_type", "local_rope_type", "is_causal", "scale_attn_weights", "scale_attn_by_inverse_layer_idx")
_SELDOM_A_DEFAULT = re.compile(r"\w*(eps|multiplier|softcap|scal|experts_per|topk|_heads)\w*")


def changed_settings(original: Original) -> Iterator[tuple[str, Flaw]]:
    if not original.folder.config.path.exists():
        text = "the original has no config.json, so the two models' settings were not compared"
        yield setting_named("all"), Flaw("no-original", text, Verdict.ERROR)
        return
    flaws = differences(original.folder.config.values, original.checkpoint.folder.config.values)
    if "model_type" in original.folder.config.values.keys() - original.checkpoint.folder.config.values.keys():
        flaws["model_type"] = Flaw("changed-setting", "it is missing, and loaders need it")
    flaws |= {"architectures": _class(original), "tie_word_embeddings": _tying(original)}
    yield from ((setting_named(key), flaw) for key, flaw in flaws.items() if flaw)


def differences(their_config: Mapping[str, Any], our_config: Mapping[str, Any]) -> dict[str, Flaw | None]:
    """A setting that only one of them states is held against the other's default, where that is known."""
    theirs, ours = settings_of(their_config), settings_of(our_config)
    their_defaults, our_defaults = defaults_of(their_config), defaults_of(our_config)
    is_a_copy = _are_of_one_release(their_config, our_config)
    flaws: dict[str, Flaw | None] = {}
    for key in theirs | ours:
        if key in theirs and key in ours:
            flaws[key] = _changed(key, theirs[key], ours[key])
        elif key in ours and key in their_defaults:
            taken = f"the original has none, for which loaders take {shown(their_defaults[key])}"
            text = f"it is {shown(ours[key])}, and {taken}"
            flaws[key] = _against_a_default(key, ours, theirs, their_defaults, text)
        elif key in ours:
            flaws[key] = _added(key, ours[key], is_a_copy)
        elif key in our_defaults:
            taken = f"it is missing, so loaders take {shown(our_defaults[key])}"
            text = f"{taken}, and the original's is {shown(theirs[key])}"
            flaws[key] = _against_a_default(key, theirs, ours, our_defaults, text)
        else:
            flaws[key] = _dropped(key, theirs, ours, is_a_copy)
    return flaws


def _against_a_default(
    key: str, stating: Mapping[str, Any], silent: Mapping[str, Any], defaults: Mapping[str, Any], text: str
) -> Flaw | None:
    """The silent config may have the value under an older name, or a section may take it from the language model."""
    value = stating[key]
    if "." in key and are_equal(value, stating.get(key.rpartition(".")[2], ())):
        return None
    older = (each for name, each in silent.items() if not (name in stating or name in defaults or each is True))
    if not isinstance(value, bool | None) and any(are_equal(each, value) for each in older):
        return None
    flaw = _changed(key, defaults[key], value)
    return flaw and replace(flaw, text=text)


def _changed(key: str, theirs: Any, ours: Any) -> Flaw | None:
    if type(theirs) is int and type(ours) is float and _COUNT.search(key):
        return Flaw(
            "changed-setting", f"it is {ours}, and transformers takes only a whole number, as the original's {theirs}"
        )
    may_be_filled_in = theirs is None or (ours is None and "key_value" not in key)
    if are_equal(theirs, ours) or not (theirs or ours) or (may_be_filled_in and FILLED_IN.search(key)):
        return None
    verdict = Verdict.WARNING if HARMLESS.search(last_word(key)) else Verdict.WRONG
    return Flaw("changed-setting", f"it is {shown(ours)}, and the original's is {shown(theirs)}", verdict)


def _added(key: str, value: Any, is_a_copy: bool) -> Flaw | None:
    """Where its default is not known. Most such settings are defaults, which one release writes and another omits."""
    if key in USUAL:
        is_changed = not are_equal(value, USUAL[key]) and (is_a_copy or key in _USUAL_IN_ALL)
    else:
        is_changed = is_a_copy and _NAMED_LIKE_A_COMPUTATION.search(key) and not FILLED_IN.search(key) and value
    if value is None or not is_changed:
        return None
    return Flaw("changed-setting", f"it is {shown(value)}, and the original has none")


def _dropped(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], is_a_copy: bool) -> Flaw | None:
    value = theirs[key]
    is_usual = are_equal(value, USUAL.get(key.rpartition(".")[2]))
    if not _NAMED_LIKE_A_COMPUTATION.search(key) or not value or is_usual or _is_kept_elsewhere(key, theirs, ours):
        return None
    is_certain = is_a_copy or key in USUAL or _SELDOM_A_DEFAULT.fullmatch(key)
    text = f"it is missing, so loaders take their default, and the original's is {shown(value)}"
    return Flaw("changed-setting", text, Verdict.WRONG if is_certain else Verdict.WARNING)


def _is_kept_elsewhere(key: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """Whether the setting has only moved or been renamed, or has gone with its whole section."""
    section = key.rpartition(".")[0]
    if section.endswith("_config") and not any(each.startswith(section) for each in ours):
        return True
    if key == "head_dim":  # Most models then divide the hidden size among the heads.
        heads = ours.get("num_attention_heads")
        return type(heads) is int and ours.get("hidden_size") == theirs[key] * heads
    if key == "num_key_value_heads":
        return theirs[key] == theirs.get("num_attention_heads")
    if re.search("window_pattern|^num_.*layers$", key):  # Newer configs list the layers, or count them in two halves.
        return any(re.search("layer_types|encoder_layers", each) for each in ours)
    return any(are_equal(value, theirs[key]) for each, value in ours.items() if each not in theirs)


def _class(original: Original) -> Flaw | None:
    """vLLM chooses a model's code by its class. A producer may save another head of the same model."""
    classes = [folder.config.values.get("architectures") for folder in (original.folder, original.checkpoint.folder)]
    if not all(isinstance(each, list) and each for each in classes):
        return None
    families = [re.split("For|With|LMHead|Model|Encoder", str(each[0]))[0].lower() for each in classes if each]
    shorter, longer = sorted(families, key=len)
    if longer.startswith(shorter):
        return None
    return Flaw("changed-setting", f"it is {shown(classes[1])}, and the original's is {shown(classes[0])}")


def _tying(original: Original) -> Flaw | None:
    """A producer may untie them, and then stores each."""
    theirs, ours = original.folder.architecture, original.checkpoint.folder.architecture
    names = original.checkpoint.modules
    # transformers 5 keeps a stored head whatever the config says, and writes true for T5 and outside a text_config.
    is_tied_by_all = ours.ties_embeddings and ours.setting("tie_word_embeddings") and "t5" not in ours.model_type
    if is_tied_by_all and theirs.ties_embeddings is False and original.has_a_head_of_its_own:
        text = "it is true, so vLLM takes the embedding for the head, and the original has a head of its own"
        return Flaw("changed-setting", text)
    if is_tied_by_all and original.checkpoint.reader.rotations and any(map(is_head, names)):
        text = "it must be false, since a rotation has untied the head, and vLLM would take the embedding for it"
        return Flaw("unusable-config", text)
    is_a_copy = _are_of_one_release(theirs.config.values, ours.config.values)
    is_dropped = ours.ties_embeddings is None and theirs.ties_embeddings and is_a_copy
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


def _are_of_one_release(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """Whether one release of a library wrote both configs, so that each key of one should be in the other."""
    return all(theirs.get(key) == ours.get(key) for key in ("transformers_version", "_diffusers_version"))
