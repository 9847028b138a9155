"""What a tensor's name says: its module, its role there, its layer, and its other spellings."""

import re
from collections.abc import Iterator
from functools import lru_cache

_STATE = re.compile(r"(.+)\.(weight\.(?:absmax|quant_map|nested_\w+|quant_state\.\w+))")
_STACK = re.compile(r"(.*experts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_FLATTENED_STACK = re.compile(r"(.*experts\.)_((?:gate_up|gate|up|down)_proj)_(\w+)")
"""As torchao names its parts."""
_LAYER = re.compile(r"(.*?(?:^|\.)\d+)\.(.+)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(.+)")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_WRAPPER = re.compile(f"^({'|'.join(map(re.escape, ('model.transformer.', 'transformer.', *_PREFIXES)))})")

# Producers save a module under the name that their own model class gives it. The order matters.
_RENAMES = tuple(
    (re.compile(old), new)
    for old, new in (
        (r"\bblock_sparse_moe\.input_linear\b", "mlp.experts.gate_up_proj"),
        (r"\bblock_sparse_moe\.output_linear\b", "mlp.experts.down_proj"),
        (r"\bblock_sparse_moe\b", "mlp"),
        (r"\brouter\.layer\b", "router"),
        (r"\b(experts\.)?switch_mlp\b", "experts"),
        (r"\bw1\b", "gate_proj"),
        (r"\bw2\b", "down_proj"),
        (r"\bw3\b", "up_proj"),
        (r"^embed_out$", "lm_head"),
        (r"^gpt_neox\.layers\b", "h"),
        (r"^gpt_neox\.", ""),
        (r"^vision_tower\.vision_model\b", "vision_tower"),
    )
)

_EMBEDDING = re.compile(r"embed(_tokens|_in|dings?)?|(word|tok|token)_embeddings?|wte|shared")
_HEADS = ("lm_head", "embed_out", "head", "output", "output_layer", "proj_out", "decoder", "vocab_projector")
_NORM = re.compile(r"norm|^ln(_|\d|$)|_ln$", re.IGNORECASE)
_BESIDE_THE_LANGUAGE = re.compile(r"vis(ion|ual)|\bvit|image|video|audio|speech|projector|merger|connector|aligner|vpm")

# Servers join each of these into one matrix.
FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

# Some checkpoints hold each of these as one matrix, and others hold its parts.
PARTS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "kv_b_proj": ("embed_q", "unembed_out"),
    "in_proj_qkv_z": ("in_proj_qkv", "in_proj_z"),
    "in_proj_b_a": ("in_proj_b", "in_proj_a"),
}
WHOLES = {part: whole for whole, parts in PARTS.items() for part in parts}


def module_and_role(tensor: str) -> tuple[str, str]:
    """A stack of experts is a bare parameter, and the roles of its companions follow an underscore."""
    if found := _FLATTENED_STACK.fullmatch(tensor):
        return found[1] + found[2], f"_weight_{found[3]}"
    if found := _STATE.fullmatch(tensor) or _STACK.fullmatch(tensor):
        return found[1], found[2] or "weight"
    module, _, role = tensor.rpartition(".")
    return module or role, role


def layer_and_kind(module: str) -> tuple[str, str]:
    """`model.layers.3` and `mlp.experts.*.up_proj`. Outside the layers there is only a kind."""
    found = _LAYER.fullmatch(module)
    return (found[1], without_numbers(found[2])) if found else ("", module)


def split_expert(module: str) -> tuple[str, int, str] | None:
    """`model.layers.3.mlp.experts`, 7 and `up_proj`, for a part of one expert."""
    found = _EXPERT.fullmatch(module)
    return (found[1], int(found[2]), found[3]) if found else None


def is_a_stack(module: str) -> bool:
    """Whether a weight of three axes under this name holds a matrix for each expert, or for each head."""
    return last_word(parent_of(common_name(module))) == "experts" or last_word(module) in PARTS["kv_b_proj"]


def without_numbers(module: str) -> str:
    return _NUMBER.sub("*", module)


def parent_of(module: str) -> str:
    return module.rpartition(".")[0]


def last_word(module: str) -> str:
    return module.rpartition(".")[2]


def sibling(module: str, word: str) -> str:
    return module.removesuffix(last_word(module)) + word


@lru_cache(maxsize=4096)
def common_name(module: str) -> str:
    """The same for each of a module's spellings."""
    name = _WRAPPER.sub("", module)
    for old, new in _RENAMES:
        name = old.sub(new, name)
    return name


def spellings(module: str) -> Iterator[str]:
    """The names under which a config may speak of it."""
    yield module
    names = dict.fromkeys((_WRAPPER.sub("", module), common_name(module)))
    yield from (prefix + name for name in names for prefix in _PREFIXES)


def aliases(module: str) -> list[str]:
    """Its spellings, if a model class may have another name for it than the files have."""
    is_usual = module == f"model.{common_name(module)}" or not layer_and_kind(module)[0]
    return [module] if is_usual else list(dict.fromkeys(spellings(module)))


def served_names(module: str) -> list[str]:
    """Its spellings, and those of what vLLM fuses it into."""
    expert = split_expert(module)
    fused = [sibling(module, WHOLES[last_word(module)])] if last_word(module) in WHOLES else []
    return [each for name in (module, *fused, *([expert[0]] if expert else [])) for each in spellings(name)]


def fused_with(module: str) -> list[str]:
    """The members of its fused group, itself included."""
    return [sibling(module, member) for group in FUSED_GROUPS if last_word(module) in group for member in group]


def is_of_the_language_model(module: str) -> bool:
    """And not of a tower for images or sound, or of what joins one to it."""
    return not _BESIDE_THE_LANGUAGE.search(module)


def is_embedding(module: str) -> bool:
    """Whether it is the table of tokens."""
    return bool(_EMBEDDING.fullmatch(last_word(module))) and _stands_outside_the_layers(module)


def is_head(module: str) -> bool:
    return last_word(module) in _HEADS and _stands_outside_the_layers(module)


def is_norm(module: str) -> bool:
    return bool(_NORM.search(last_word(module)))


def is_router(module: str) -> bool:
    return last_word(module) in ("gate", "router", "wg", "shared_expert_gate") or ".router." in module


def _stands_outside_the_layers(module: str) -> bool:
    return is_of_the_language_model(module) and not layer_and_kind(module)[0] and "mtp" not in module
