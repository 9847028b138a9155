"""Whether the tensors have the sizes that the config gives.

Where every tensor disagrees with a setting, the finding is the setting's. Otherwise it is each stray tensor's.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..checkpoint import Checkpoint
from ..files.names import (
    common_name,
    is_a_stack,
    is_embedding,
    is_head,
    last_word,
    layer_and_kind,
    parent_of,
    split_expert,
)
from ..flaws import Flaw, setting_named

_BLOCKS = r"(?:self_attn|mlp(?:\.experts\.\*|\.shared_experts?)?)"
_READS_THE_STREAM = re.compile(rf"{_BLOCKS}\.([qkv]|qkv|q_a|gate|up|gate_up)_proj")
_WRITES_THE_STREAM = re.compile(rf"{_BLOCKS}\.(o|down)_proj")


class StatedSize(NamedTuple):
    """That a module's rows or columns are as many as a setting says."""

    setting: str
    module: str
    axis: str
    found: int
    expected: tuple[int, ...]
    may_vary: bool = False
    """Whether some layers may have a size of their own."""


def wrong_sizes(checkpoint: Checkpoint) -> Iterator[tuple[str, Flaw]]:
    architecture = checkpoint.folder.architecture
    for name, flaw in (*_false_claims(checkpoint), *_surplus(checkpoint)):
        yield name, architecture.going_by_names(flaw)


def _false_claims(checkpoint: Checkpoint) -> Iterator[tuple[str, Flaw]]:
    by_setting: dict[str, list[StatedSize]] = defaultdict(list)
    for claim in _claims(checkpoint):
        if claim.expected[0]:
            by_setting[claim.setting].append(claim)
    for setting, claims in by_setting.items():
        false = [claim for claim in claims if claim.found not in claim.expected]
        is_the_settings = len(false) == len(claims)
        for claim in false[:1] if is_the_settings else false:
            fact = f"has {claim.found:,} {claim.axis}, where the config's {setting} makes {claim.expected[0]:,}"
            if is_the_settings:
                yield setting_named(setting), Flaw("wrong-shape", f"{claim.module} {fact}")
            elif not claim.may_vary:
                yield claim.module, Flaw("wrong-shape", f"it {fact}")


def _claims(checkpoint: Checkpoint) -> Iterator[StatedSize]:
    architecture = checkpoint.folder.architecture
    layers = checkpoint.language_layers
    if not layers or not architecture.generates_text:
        return
    hidden = (architecture.size("hidden_size"),)
    vocabulary = tuple(dict.fromkeys([architecture.size("vocab_size"), *architecture.sizes_named("vocab").values()]))
    for module in checkpoint.layers.get("", ()):
        is_ours = parent_of(module.name) in (parent_of(parent_of(layers[0])), "", "language_model")
        is_a_table = is_ours and (is_embedding(module.name) or is_head(module.name))
        if is_a_table and (shape := checkpoint.shape_of(module.name)):
            yield StatedSize("vocab_size", module.name, "rows", shape[0], vocabulary)
    seen = set()
    for module in (module for layer in layers for module in checkpoint.layers[layer]):
        name = module.name
        kind = layer_and_kind(common_name(name))[1]
        stored = module.tensors.get("weight")
        if kind.endswith("_layernorm") and "." not in kind and stored and len(stored.shape) == 1:
            yield StatedSize("hidden_size", name, "elements", stored.count, hidden, may_vary=stored.count > hidden[0])
        # An expert that is stored as the one before it has that one's shape.
        stored_as = (kind, *(each.shape for each in module.tensors.values()))
        if "*" in kind and stored_as in seen:
            continue
        seen.add(stored_as)
        if (_READS_THE_STREAM.fullmatch(kind) or _WRITES_THE_STREAM.fullmatch(kind)) and not is_a_stack(name):
            yield from _of_projection(checkpoint, name, kind)


def _of_projection(checkpoint: Checkpoint, name: str, kind: str) -> Iterator[StatedSize]:
    architecture = checkpoint.folder.architecture
    if not (shape := checkpoint.shape_of(name)):
        return
    sides = [("columns", shape[1]), ("rows", shape[0])]
    (outer_axis, outer), (axis, inner) = sides if _READS_THE_STREAM.fullmatch(kind) else sides[::-1]
    yield StatedSize("hidden_size", name, outer_axis, outer, (architecture.size("hidden_size"),))

    word = last_word(kind)
    varies = bool(architecture.setting("block_configs") or architecture.setting("use_double_wide_mlp"))
    if kind.startswith("mlp") and "shared" not in kind:
        setting = "moe_intermediate_size" if "*" in kind else "intermediate_size"
        setting = setting if architecture.size(setting) else "intermediate_size"
        sizes = [architecture.size(setting), *architecture.sizes_named("(intermediate|ffn).*(size|dim)").values()]
        parts = 2 if word == "gate_up_proj" else 1
        yield StatedSize(setting, name, axis, inner, tuple(parts * size for size in sizes), varies)
    elif word in ("q_proj", "k_proj") and not architecture.setting("kv_lora_rank"):
        setting = "num_attention_heads" if word == "q_proj" else "num_key_value_heads"
        size = architecture.size(setting) * architecture.head_dim
        # Beside linear attention, Qwen's q_proj holds a gate too.
        layer_types = architecture.setting("layer_types")
        is_hybrid = "linear_attention" in str(layer_types) or architecture.setting("full_attention_interval")
        has_other_heads = len(architecture.sizes_named("head")) > 3 or bool(layer_types)
        expected = (size, 2 * size) if is_hybrid and word == "q_proj" else (size,)
        yield StatedSize(setting, name, axis, inner, expected, varies or has_other_heads)


def _surplus(checkpoint: Checkpoint) -> Iterator[tuple[str, Flaw]]:
    """Loaders build as many layers and experts as the config counts, and drop the others or stop."""
    architecture = checkpoint.folder.architecture
    layers = checkpoint.language_layers
    stated = architecture.size("num_hidden_layers")
    if stated and len(layers) > stated and architecture.generates_text:
        text = f"it is {stated}, and the checkpoint has {len(layers)} layers"
        yield setting_named("num_hidden_layers"), Flaw("wrong-shape", text)
    stated = architecture.size("num_experts")
    for module in (module for layer in layers if stated for module in checkpoint.layers[layer]):
        if found := split_expert(module.name):
            count = max(found[1] + 1, stated)  # One that is missing has a finding of its own.
        elif last_word(parent_of(common_name(module.name))) == "experts":
            count = max((each.shape[0] for each in module.tensors.values() if len(each.shape) > 2), default=stated)
        else:
            continue
        if count != stated:
            text = f"the config counts {stated} experts, which {module.name} does not fit"
            yield setting_named("num_experts"), Flaw("wrong-shape", text)
            return
