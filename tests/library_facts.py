"""Asks transformers and diffusers for their defaults and their names, and as a script writes the audit's tables."""

import contextlib
import functools
import inspect
import json
import logging
import sys
import warnings

import torch
import transformers
from producers import OUTSIDE
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto import modeling_auto

from samebits.harness.audit.files import renames
from samebits.harness.audit.files.names import without_numbers
from samebits.harness.audit.original.settings import defaults
from samebits.harness.audit.original.settings.configs import FILLED_IN, HARMLESS
from samebits.harness.audit.original.settings.words import settings_of

SHOWN_BY_THE_TENSORS = ("hidden_size", "vocab_size", "num_hidden_layers")
OF_ROPE = ("rope_type", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")
TASKS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
TASKS += ("IMAGE_CLASSIFICATION", "OBJECT_DETECTION")


def defaults_of_a_type(model_type):
    """The table's entries for it and its sections."""
    return dict(_with_sections(model_type, transformers.CONFIG_MAPPING[model_type]))


def _with_sections(name, kind):
    try:
        config = kind()
    except Exception:  # It is made of other configs, or needs another library.
        return
    yield name, _fixed_defaults(kind)
    for key, section in vars(config).items():
        if isinstance(section, transformers.PreTrainedConfig):
            own = section.model_type
            if imposed := _imposed(kind, key, type(section)):
                yield f"{name}/{key}", imposed
            if own != name and own in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[own] is type(section):
                yield f"{name}.{key}", own
            else:
                yield from _with_sections(f"{name}.{key}", type(section))


def _imposed(kind, key, inner):
    """The settings of a section that its parent fills in."""
    try:
        found = _own_settings(getattr(kind(**{key: {"model_type": inner.model_type}}), key))
        return {name: found.get(name) for name, usual in _fixed_defaults(inner).items() if found.get(name) != usual}
    except Exception:  # It takes no such section.
        return {}


@functools.cache
def _fixed_defaults(kind):
    """Without those that the class works out from other settings."""
    stated = {name: each.default for name, each in inspect.signature(kind.__init__).parameters.items()}
    stated = {name: value for name, value in stated.items() if isinstance(value, bool | int | float | str | None)}
    typed = {"model_type": kind.model_type}
    declared, usual = settings_of(typed | stated), _own_settings(kind())
    found = {key: value for key, value in usual.items() if key in OF_ROPE or declared.get(key, ...) == value}
    for name, value in stated.items():
        if isinstance(value, int | float):
            other = {name: not value if isinstance(value, bool) else 2 * value or 1}
            with contextlib.suppress(Exception):
                changed, meant = _own_settings(kind(**other)), settings_of(typed | other)
                found = {key: each for key, each in found.items() if changed.get(key) == each or key in meant}
    return _of_the_output(found)


def _own_settings(config):
    saved = json.loads(config.to_json_string(use_diff=False))
    sections = [key for key, value in vars(config).items() if isinstance(value, transformers.PreTrainedConfig)]
    return settings_of({key: value for key, value in saved.items() if key not in sections})


def _of_the_output(settings):
    return {
        key: value
        for key, value in sorted(settings.items())
        if not HARMLESS.search(key.rpartition(".")[2]) and key not in SHOWN_BY_THE_TENSORS
        if value is not None or not FILLED_IN.search(key)
    }


def defaults_of_diffusers():
    sys.path.append(str(OUTSIDE))
    import diffusers

    found = {}
    for name in dir(diffusers):
        if name.endswith("Scheduler") or "Model" in name or "Autoencoder" in name:
            with contextlib.suppress(Exception):
                kind = getattr(diffusers, name)
                if issubclass(kind, diffusers.ModelMixin | diffusers.SchedulerMixin):
                    parameters = inspect.signature(kind.__init__).parameters.values()
                    stated = {each.name: each.default for each in parameters if each.default is not each.empty}
                    settings = settings_of(json.loads(json.dumps(stated)))
                    found[name] = settings if name.endswith("Scheduler") else _of_the_output(settings)
    return found


def names_of_a_type(model_type):
    """The prefix of its heads, and each linear layer's name in the files with that in the model."""
    by_task = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    names = [each[model_type] for each in (*by_task, modeling_auto.MODEL_MAPPING_NAMES) if model_type in each]
    try:
        kind = getattr(transformers, names[0] if isinstance(names[0], str) else names[0][0])
        with torch.device("meta"):
            model = kind._from_config(transformers.CONFIG_MAPPING[model_type]())
    except Exception:  # It has no model of its own, or needs another library.
        return "", {}
    undone = [each.reverse_transform() for each in reversed(get_model_conversion_mapping(model, add_legacy=False))]
    steps = [[each for each in undone if isinstance(each, step)] for step in (WeightRenaming, WeightConverter)]
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            stored, is_split_or_joined = rename_source_key(f"{name}.weight", *steps, reverse=True)
            if not is_split_or_joined:
                found[stored.removesuffix(".weight")] = name
    return model.base_model_prefix, found


def renames_of_a_type(model_type):
    """The fewest first words that tell each new name. A model whose layers are renumbered has no entry."""
    prefix, names = names_of_a_type(model_type)
    names = {name: name for name in names.values()} | names  # Files may have the new names already.
    found = {}
    for stored, loaded in names.items():
        if renames.renamed(stored, found) != loaded:
            sound = (each for each in _starts(stored, loaded) if _harms_none(each, names))
            found |= next(sound, {})
    is_right = all(renames.renamed(stored, found) == loaded for stored, loaded in names.items())
    return {model_type: {"prefix": prefix, "names": found}} if found and is_right else {}


def _starts(stored, loaded):
    old, new = stored.split("."), loaded.split(".")
    for kept in range(min(len(old), len(new)) - 1, -1, -1):
        if old[len(old) - kept :] == new[len(new) - kept :]:
            start, new_start = (".".join(words[: len(words) - kept]) for words in (old, new))
            yield {without_numbers(start): without_numbers(new_start)}
            parent, dot, last = start.rpartition(".")
            yield {without_numbers(parent) + dot + last: without_numbers(new_start)}


def _harms_none(entry, names):
    try:
        return all(renames.renamed(stored, entry) in (stored, loaded) for stored, loaded in names.items())
    except IndexError:
        return False


def _write(path, entries):
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in sorted(entries.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    types = list(transformers.CONFIG_MAPPING.keys())
    of_transformers = {key: entry for each in types for key, entry in defaults_of_a_type(each).items()}
    _write(defaults.TABLE, of_transformers | defaults_of_diffusers())
    _write(renames.TABLE, {key: entry for each in types for key, entry in renames_of_a_type(each).items()})
