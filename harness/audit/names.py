"""What a tensor's name says: its module, its role there, its layer, and its other spellings."""

import re
from collections.abc import Iterator

_STATE = re.compile(r"(.+)\.(weight\.(?:absmax|quant_map|nested_\w+|quant_state\.\w+))")
_STACK = re.compile(r"(.*experts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_LAYER = re.compile(r"(.*?(?:^|\.)\d+)\.(.+)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(.+)")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer)\.)+")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.", "language_model.model.")

# Producers save a module under the name that their own model class gives it.
_SYNONYMS = {"block_sparse_moe": "mlp", "switch_mlp": "experts", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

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


def module_and_role(tensor: str) -> tuple[str, str]:
    """A stack of experts is a bare parameter, and the roles of its companions follow an underscore."""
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


def without_numbers(module: str) -> str:
    return _NUMBER.sub("*", module)


def parent_of(module: str) -> str:
    return module.rpartition(".")[0]


def last_word(module: str) -> str:
    return module.rpartition(".")[2]


def common_name(module: str) -> str:
    """The same for each of a module's spellings."""
    return _renamed(_WRAPPERS.sub("", module))


def spellings(module: str) -> Iterator[str]:
    """The names under which a config may speak of it."""
    yield module
    bare = _WRAPPERS.sub("", module)
    yield from (prefix + name for name in dict.fromkeys((bare, _renamed(bare))) for prefix in _PREFIXES)


def fused_with(module: str) -> list[str]:
    """The members of its fused group, itself included."""
    word = last_word(module)
    return [module.removesuffix(word) + member for group in FUSED_GROUPS if word in group for member in group]


def _renamed(module: str) -> str:
    return ".".join(_SYNONYMS.get(word, word) for word in module.split("."))
