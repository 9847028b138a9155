"""What keeps llama.cpp from loading or running a file whose header it can read."""

import math
import re
from collections.abc import Iterator

from gguf import MODEL_ARCH_NAMES

from ....reports.model import Verdict
from ....reports.words import count
from ..files.tensors import Stored
from ..flaws import Flaw, setting_named
from .architectures import CONVERSIONS, SETTINGS
from .model import UNCONVERTED, GgufModel
from .splitting import RULES

_NEEDED = ("block_count", "context_length", "embedding_length", "attention.head_count")
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_READ = (
    *SETTINGS,
    *("vocab_size", "attention.value_length", "attention.causal", "rope.dimension_count", "rope.scaling.attn_factor"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
)
_TYPES = {
    "UINT32": re.compile(r".*_(count|count_kv|length|rank|window|size|token_id)"),
    "FLOAT32": re.compile(r".*(_epsilon|freq_base|factor|scale|softcapping)"),
    "BOOL": re.compile(r".*\.(causal|finetuned|add_\w+)"),
    "STRING": re.compile(r".*\.(type|name|model|pre)"),
}
_OF_ANY_MODEL = re.compile(r"general\.name|tokenizer\.ggml\.(model|pre|add_\w+|(bos|eos|unknown|padding)_token_id)")
_BY_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
_SCALINGS = ("none", "linear", "yarn", "longrope")
_ALIGNMENT = 32
_VECTOR = re.compile(r".*(norm|ln_[12f])|rope_(freqs|factors_\w+)")


def refusals(model: GgufModel) -> Iterator[tuple[str, Flaw]]:
    for key, problem in (*_of_types(model), *_of_settings(model), *_of_the_tokenizer(model)):
        yield setting_named(key), Flaw("unusable-config", problem)
    for key, doubt in _of_names(model):
        yield setting_named(key), Flaw("unusable-config", doubt, Verdict.WARNING)
    for name, module in model.modules.items():
        if name.startswith(UNCONVERTED):
            text = "it has its name in transformers, under which llama.cpp does not find it"
            yield name, Flaw("missing-tensor", text)
        for role, stored in module.tensors.items() if model.conversion.model_types else ():
            if role == "bias" or (role == "weight" and _VECTOR.fullmatch(name)):
                yield from ((name, flaw) for flaw in _of_a_vector(role, stored))


def _of_a_vector(role: str, stored: Stored) -> Iterator[Flaw]:
    if stored.dtype != "F32":
        yield Flaw("wrong-dtype", f"{role} is {stored.dtype}, and llama.cpp stops unless it is F32")
    if stored.shape[-1] == 1 < stored.shape[0] == stored.count:
        yield Flaw("wrong-shape", f"{role} is a column, {list(stored.shape)}, and llama.cpp takes only a row")


def _of_types(model: GgufModel) -> Iterator[tuple[str, str]]:
    keys = {f"{model.architecture_name}.{key}": key for key in _READ}
    keys |= {key: key for key in model.types if _OF_ANY_MODEL.fullmatch(key)}
    for whole, key in keys.items():
        found = model.types.get(whole)
        wanted = next((kind for kind, pattern in _TYPES.items() if pattern.fullmatch(key)), found)
        if found not in (None, wanted, "ARRAY"):
            yield key, f"its type is {found}, and llama.cpp takes only {wanted}"


def _of_settings(model: GgufModel) -> Iterator[tuple[str, str]]:
    settings, size = model.settings, model.architecture.size
    if any(stored.start % _ALIGNMENT for stored in model.listing):
        yield "general.alignment", f"llama.cpp stops unless each tensor starts at a multiple of {_ALIGNMENT} bytes"
    if not model.conversion.model_types:
        stated = model.architecture_name
        meant = next((name for name, each in CONVERSIONS.items() if stated in each.model_types), None)
        if meant and stated not in MODEL_ARCH_NAMES.values():
            yield "general.architecture", f"it is {stated}, as in transformers, and llama.cpp calls that {meant}"
        return
    needed = (*_NEEDED, _EPSILONS[model.architecture_name in ("gpt2", "command-r")])
    for key in (*needed, "logit_scale") if model.architecture_name.startswith("granite") else needed:
        if key not in settings:
            yield key, "it is missing, and llama.cpp needs it"
    for key in (*_EPSILONS, "rope.freq_base"):
        if isinstance(value := settings.get(key), float) and not 0 < value < math.inf:
            yield key, f"it is {value}, and must be positive"
    for key in _BY_LAYER:
        if isinstance(value := settings.get(key), list) and len(value) != settings.get("block_count"):
            yield key, f"it lists {len(value)} values, and llama.cpp needs one for each layer"
    if (used := size("num_experts_per_tok")) > size("num_experts"):
        yield "expert_used_count", f"it is {used}, and the model has {count(size('num_experts'), 'expert')}"
    if (scaling := settings.get("rope.scaling.type", "none")) not in _SCALINGS:
        yield "rope.scaling.type", f"it is {scaling}, and llama.cpp takes only {', '.join(_SCALINGS)}"
    for key in (*_NEEDED, "attention.head_count_kv", "attention.key_length"):
        if settings.get(key) == 0:
            yield key, "it is 0, and must be positive"
    head = model.architecture.head_dim
    if head and not size("kv_lora_rank") and (values := settings.get("attention.value_length", head)) != head:
        yield "attention.value_length", f"it is {values}, and the size of a head is {head}"
    if model.architecture_name == "llama" and head and (turned := settings.get("rope.dimension_count", head)) != head:
        yield "rope.dimension_count", f"it is {turned}, and llama.cpp takes only the size of a head, {head}"


def _of_the_tokenizer(model: GgufModel) -> Iterator[tuple[str, str]]:
    kind = model.metadata.get("tokenizer.ggml.model")
    needed = ["model"] if model.conversion.model_types else []
    needed += {"gpt2": ["tokens", "merges"], "llama": ["tokens"], "bert": ["tokens"], "t5": ["tokens"]}.get(
        str(kind), []
    )
    for key in (f"tokenizer.ggml.{word}" for word in needed):
        if key not in model.metadata:
            yield key, "it is missing, and llama.cpp needs it"


def _of_names(model: GgufModel) -> Iterator[tuple[str, str]]:
    """llama.cpp adds names with new models, and old files lack that of their splitting."""
    unknown = "it is {}, on which llama.cpp stops unless a recent release has added that name"
    if model.architecture_name not in MODEL_ARCH_NAMES.values():
        yield "general.architecture", unknown.format(model.architecture_name)
    name = model.metadata.get("tokenizer.ggml.pre")
    if model.metadata.get("tokenizer.ggml.model") == "gpt2" and str(name) not in RULES:
        missing = "it is missing, so llama.cpp splits texts by a rule that few models were trained with"
        yield "tokenizer.ggml.pre", unknown.format(name) if name else missing
