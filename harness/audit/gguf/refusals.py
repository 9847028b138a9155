"""What keeps llama.cpp from loading or running a file whose header it can read."""

import math
from collections.abc import Iterator

from ....reports.model import Verdict
from ..flaws import Flaw, setting_named
from .architectures import SETTINGS
from .model import UNCONVERTED, GgufModel
from .splitting import RULES

_NEEDED = ("block_count", "context_length", "embedding_length", "attention.head_count")
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_SIZES = ("_count", "_count_kv", "_length", "_rank", "_window")
_FLOATS = ("_epsilon", "freq_base", "factor", "scale", "softcapping")


def refusals(model: GgufModel) -> Iterator[tuple[str, Flaw]]:
    for key, problem in (*_of_settings(model), *_of_the_tokenizer(model)):
        yield setting_named(key), Flaw("unusable-config", problem)
    if doubt := _of_the_splitting(model):
        yield setting_named("tokenizer.ggml.pre"), Flaw("unusable-config", doubt, Verdict.WARNING)
    for name, module in model.modules.items():
        if name.startswith(UNCONVERTED):
            yield (
                name,
                Flaw("missing-tensor", "it has its name in transformers, under which llama.cpp does not find it"),
            )
        for role, stored in module.tensors.items() if model.conversion.model_types else ():
            is_a_vector = role == "bias" or (role == "weight" and name.endswith(("norm", "ln_1", "ln_2", "ln_f")))
            if is_a_vector and stored.dtype != "F32":
                yield name, Flaw("wrong-dtype", f"{role} is {stored.dtype}, and llama.cpp stops unless it is F32")


def _of_settings(model: GgufModel) -> Iterator[tuple[str, str]]:
    settings = model.settings
    for key in (*SETTINGS, "rope.dimension_count", "attention.value_length"):
        found = model.types.get(f"{model.architecture_name}.{key}")
        wanted = "UINT32" if key.endswith(_SIZES) else "FLOAT32" if key.endswith(_FLOATS) else found
        if found not in (None, wanted, "ARRAY"):
            yield key, f"its type is {found}, and llama.cpp takes only {wanted}"
    if not model.conversion.model_types:
        return
    for key in (*_NEEDED, _EPSILONS[model.architecture_name in ("gpt2", "command-r")]):
        if key not in settings:
            yield key, "it is missing, and llama.cpp needs it"
    for key in (*_EPSILONS, "rope.freq_base"):
        if isinstance(value := settings.get(key), float) and not 0 < value < math.inf:
            yield key, f"it is {value}, and must be positive"


def _of_the_tokenizer(model: GgufModel) -> Iterator[tuple[str, str]]:
    kind = model.metadata.get("tokenizer.ggml.model")
    needed = ["model"] if model.conversion.model_types else []
    needed += {"gpt2": ["tokens", "merges"], "llama": ["tokens"], "bert": ["tokens"], "t5": ["tokens"]}.get(
        str(kind), []
    )
    for key in (f"tokenizer.ggml.{word}" for word in needed):
        if key not in model.metadata:
            yield key, "it is missing, and llama.cpp needs it"


def _of_the_splitting(model: GgufModel) -> str | None:
    """Old files lack the name, and llama.cpp adds new names with new models."""
    name = model.metadata.get("tokenizer.ggml.pre")
    if model.metadata.get("tokenizer.ggml.model") != "gpt2" or str(name) in RULES:
        return None
    if name:
        return f"it is {name}, on which llama.cpp stops unless a recent release has added that name"
    return "it is missing, so llama.cpp splits texts by a rule that few models were trained with"
