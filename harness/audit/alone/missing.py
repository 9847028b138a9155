"""Modules that should be there and are not, by the config and by what stands beside them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from ....reports.model import Verdict
from ..checkpoint import Checkpoint
from ..files.names import (
    common_name,
    is_embedding,
    is_head,
    is_norm,
    is_of_the_language_model,
    is_router,
    last_word,
    layer_and_kind,
    parent_of,
    sibling,
    split_expert,
)
from ..files.wiring import FEED_FORWARDS, MIXERS, WRITERS
from ..flaws import Flaw

_MOST_COUNTED = 4096

_NORMS = ("input_layernorm", "post_attention_layernorm")
_NORMS_OF_GEMMA = (*_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")

# A block that has the first of a row has one of the others.
_COMPANIONS = (
    ("gate_proj", ("up_proj", "q_proj", "qkv_proj", "q_a_proj")),
    ("down_proj", ("up_proj", "gate_up_proj", "gate_proj")),
    ("k_proj", ("q_proj",)),
    ("v_proj", ("k_proj",)),
    ("fc2", ("fc1",)),
)
_COMPANIONS_IN_LLAMA = (
    ("up_proj", ("gate_proj",)),
    ("q_proj", ("k_proj", "kv_a_proj_with_mqa")),
    ("k_proj", ("v_proj",)),
    ("o_proj", ("q_proj", "qkv_proj", "q_a_proj")),
)
_READERS = ("q_proj", "qkv_proj", "q_a_proj", "query_key_value", "c_attn", "up_proj", "gate_up_proj", "fc1", "c_fc")
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

Absence = tuple[str, str]
"""The name that a module would have, and why it should be there."""


def absences(checkpoint: Checkpoint) -> Iterator[tuple[str, Flaw]]:
    architecture = checkpoint.folder.architecture
    found: dict[str, Flaw] = {}
    for finder in (_ends, _layers, _experts):
        for name, text in finder(checkpoint):
            found.setdefault(name, Flaw("missing-tensor", text))
    for finder in (_final_norm, _vision_tower, _routers, _in_each_layer, _in_each_block, _among_layers):
        for name, text in finder(checkpoint):
            found.setdefault(name, architecture.going_by_names(Flaw("missing-tensor", text)))
    if architecture.draft_layers and not any(map(architecture.is_draft, checkpoint.modules)):
        text = "the config counts draft layers, and there are none, so speculative decoding cannot use them"
        found["mtp"] = Flaw("missing-tensor", text, Verdict.WARNING)
    yield from found.items()


def _ends(checkpoint: Checkpoint) -> Iterator[Absence]:
    architecture = checkpoint.folder.architecture
    if not checkpoint.language_layers or not architecture.generates_text:
        return
    outer = _outside_the_layers(checkpoint)
    ties = architecture.ties_embeddings
    has_a_head = any(map(is_head, outer)) or any("head" in name for name in outer)
    has_an_embedding = any(is_embedding(name) or ("emb" in name and "pos" not in name) for name in outer)
    # Of two tied tensors safetensors keeps one, which may be the head.
    if not has_an_embedding and not (ties and has_a_head):
        yield _beside_the_layers(checkpoint, "embed_tokens"), "the model has no embedding"
    if not has_a_head and (ties is False or (ties is None and architecture.is_like_llama)):
        yield "lm_head", "the model has no head, and the config does not tie it to the embedding"


def _vision_tower(checkpoint: Checkpoint) -> Iterator[Absence]:
    towers = (name for name in checkpoint.modules if not is_of_the_language_model(name) and "projector" not in name)
    if checkpoint.folder.architecture.describes_a_vision_tower and not any(towers):
        yield "vision_tower", "the config describes a vision tower, and there is none"


def _final_norm(checkpoint: Checkpoint) -> Iterator[Absence]:
    if not checkpoint.language_layers or not checkpoint.folder.architecture.generates_text:
        return
    words = {last_word(module.name) for module in checkpoint.layers[checkpoint.language_layers[0]]}
    if not words.isdisjoint((*_NORMS_OF_GEMMA, "ln_1")) and not any(map(is_norm, _outside_the_layers(checkpoint))):
        yield _beside_the_layers(checkpoint, "norm"), "the model has no norm after its last layer"


def _outside_the_layers(checkpoint: Checkpoint) -> list[str]:
    return [module.name for module in checkpoint.layers.get("", ()) if is_of_the_language_model(module.name)]


def _beside_the_layers(checkpoint: Checkpoint, word: str) -> str:
    return sibling(parent_of(checkpoint.language_layers[0]), word)


def _layers(checkpoint: Checkpoint) -> Iterator[Absence]:
    layers = checkpoint.language_layers
    if not layers or checkpoint.folder.architecture.setting("block_configs"):  # There a layer may do nothing.
        return
    numbers = {int(last_word(layer)) for layer in layers}
    stated = checkpoint.folder.architecture.size("num_hidden_layers")
    for number in range(0 if stated else min(numbers), min(max(stated, max(numbers)), _MOST_COUNTED)):
        if number not in numbers:
            yield f"{parent_of(layers[0])}.{number}", "this layer has no tensors"


def _experts(checkpoint: Checkpoint) -> Iterator[Absence]:
    architecture = checkpoint.folder.architecture
    lists: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for experts, number, part in filter(None, map(split_expert, checkpoint.modules)):
        lists[experts][number].add(part)
    for experts, parts in lists.items():
        usual = Counter(part for own in parts.values() for part in own)
        is_counted = is_of_the_language_model(experts) and not architecture.is_draft(experts)
        stated = architecture.size("num_experts") if is_counted else 0
        for number in range(min(max(stated, max(parts) + 1), _MOST_COUNTED)):
            if number not in parts:
                yield f"{experts}.{number}", "this expert has no tensors"
                continue
            for part in sorted(usual.keys() - parts[number]):
                if 2 * usual[part] >= len(parts):
                    yield f"{experts}.{number}.{part}", "it has no tensors, and the other experts have it"


def _routers(checkpoint: Checkpoint) -> Iterator[Absence]:
    for layer in checkpoint.language_layers if checkpoint.folder.architecture.size("num_experts") > 1 else ():
        names = [module.name for module in checkpoint.layers[layer]]
        routers = [name for name in names if is_router(name) and "shared" not in name]
        experts = [name for name in names if re.search(r"\b(experts|moe)\.(?!gate$|router)", common_name(name))]
        if experts and not routers:
            block = re.split(r"\.(?:experts|switch_mlp|input_linear|output_linear)\b", experts[0])[0]
            yield f"{block}.gate", "the layer has experts, and no router"
        if routers and not experts:
            yield f"{parent_of(routers[0])}.experts", "the layer has a router, and no experts"


def _in_each_layer(checkpoint: Checkpoint) -> Iterator[Absence]:
    architecture = checkpoint.folder.architecture
    is_gemma = re.fullmatch(r"gemma[23](_text)?", architecture.model_type)
    for layer in checkpoint.language_layers if is_gemma or architecture.is_like_llama else ():
        words = {module.name.removeprefix(f"{layer}.").partition(".")[0] for module in checkpoint.layers[layer]}
        lacking = [norm for norm in (_NORMS_OF_GEMMA if is_gemma else _NORMS) if norm not in words]
        for block, pattern in (("self_attn", MIXERS), ("mlp", FEED_FORWARDS)):
            if not any(map(pattern.fullmatch, words)):
                lacking.append(block)
        yield from ((f"{layer}.{word}", f"every layer of a {architecture.model_type} model has it") for word in lacking)


def _in_each_block(checkpoint: Checkpoint) -> Iterator[Absence]:
    architecture = checkpoint.folder.architecture
    is_like_llama = architecture.is_like_llama or re.fullmatch(r"gemma[23]?(_text)?", architecture.model_type)
    companions = (*_COMPANIONS, *(_COMPANIONS_IN_LLAMA if is_like_llama else ()))
    blocks: dict[str, set[str]] = defaultdict(set)
    for module in (module for layer in checkpoint.language_layers for module in checkpoint.layers[layer]):
        if module.has_a_weight:
            blocks[parent_of(module.name)].add(last_word(module.name))
    for block, spelt in blocks.items():
        spellings = _NUMBERED if not spelt.isdisjoint(_NUMBERED.values()) else {}
        words = set(map(common_name, spelt))
        is_a_mixer = MIXERS.fullmatch(last_word(block))
        if not (is_a_mixer or FEED_FORWARDS.fullmatch(last_word(block)) or "expert" in block):
            continue
        lacking = [(others[0], word) for word, others in companions if word in words and words.isdisjoint(others)]
        if not any(map(WRITERS.fullmatch, words)):
            lacking += [("o_proj" if is_a_mixer else "down_proj", word) for word in _READERS if word in words]
        for absent, present in lacking:
            text = f"it has no weight, and {spellings.get(present, present)} is of no use without it"
            yield f"{block}.{spellings.get(absent, absent)}", text


def _among_layers(checkpoint: Checkpoint) -> Iterator[Absence]:
    """Where one layer alone has only a part of what most have."""
    is_draft = checkpoint.folder.architecture.is_draft
    lists: dict[str, dict[str, frozenset[tuple[str, str]]]] = defaultdict(dict)
    for layer, modules in checkpoint.layers.items():
        if last_word(parent_of(layer)) in ("layers", "layer", "h", "blocks") and not is_draft(modules[0].name):
            modules = [module for module in modules if not checkpoint.reader.rotations.holds_one(module.name)]
            held = ((module.name, role) for module in modules for role in ("weight", "bias") if module.has(role))
            lists[parent_of(layer)][layer] = frozenset((layer_and_kind(name)[1], role) for name, role in held)
    for layers in lists.values():
        builds = Counter(layers.values())
        for layer, own in layers.items():
            fuller = [build for build, number in builds.items() if own < build and 2 * number > len(layers)]
            if fuller and builds[own] == 1:
                for kind, role in sorted(min(fuller, key=len) - own):
                    if "*" not in kind and not (is_norm(kind) and last_word(layer) == "0"):
                        yield f"{layer}.{kind}", f"it has no {role}, and the other layers have one"
