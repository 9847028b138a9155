"""Whether each of the original's tensors is in the checkpoint, or is covered by a rule."""

import re
from collections.abc import Iterable, Iterator

from ....reports.model import Verdict
from ..files.folder import StoredModule
from ..files.names import (
    PARTS,
    WHOLES,
    is_a_stack,
    is_embedding,
    is_head,
    is_of_the_language_model,
    last_word,
    parent_of,
)
from ..files.tensors import Stored
from ..flaws import Flaw
from .model import Original, Place

_REBUILT = re.compile(
    r"(inv_freq|position_ids|token_type_ids|num_batches_tracked|masked_bias|causal_mask|(cos|sin)_cached|_float_tensor"
    r"|masked_spec_embed|relative_position_index|_extra_state"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
)


def is_rebuilt(stored: Stored) -> bool:
    """Whether it is a buffer that loaders make themselves, or never read. GPT-2 calls its mask of four axes a bias."""
    return bool(_REBUILT.search(stored.name)) or (stored.name.endswith(".bias") and len(stored.shape) == 4)


def left_out(original: Original) -> Iterator[tuple[str, Flaw]]:
    """Each with its module's name: the checkpoint's where it has that module, and otherwise the original's."""
    checkpoint = original.checkpoint
    names = {Place.of(name): name for name in checkpoint.modules}
    present = {piece for module in checkpoint.modules.values() for piece in _pieces(module, original)}
    places = {place.path for place in names}
    for name in original.rope_factors.keys() - checkpoint.modules.keys():
        yield name, Flaw("missing-tensor", "the original scales its RoPE, and llama.cpp does so only with this tensor")
    for module in original.folder.modules.values():
        lacking = [piece for piece in _pieces(module, original) if piece not in present]
        roles = [role for role in dict.fromkeys(role for _, role in lacking) if not _is_covered(module, role, original)]
        if not roles:
            if Place.of(module.name).path not in places and _is_cut_otherwise(module, original):
                text = "the checkpoint holds it only fused or split, and transformers does not load it so"
                yield module.name, Flaw("missing-tensor", text, Verdict.WARNING)
            continue
        place = lacking[0][0]
        name = names.get(Place.of(module.name), module.name)
        what = f"its {' and '.join(roles)}" if name in checkpoint.modules or roles != ["weight"] else "it"
        if is_a_stack(module.name) and len(lacking) < len(list(_pieces(module, original))):
            what += f" for {last_word(place.path)} of expert {place.expert}"
        text = f"the original has {what}, and the checkpoint does not"
        if original.folder.architecture.is_draft(module.name) or _is_beyond_the_layers(module.name, original):
            if checkpoint.folder.architecture.draft_layers:
                yield name, Flaw("missing-tensor", f"{text}; only speculative decoding needs it", Verdict.WARNING)
        elif not is_of_the_language_model(module.name) and original.converter:
            continue  # llama.cpp keeps towers in a file of their own.
        elif not is_of_the_language_model(module.name) and _was_made_for_text_alone(original):
            yield name, Flaw("missing-tensor", f"{text}; its config describes a model for text alone", Verdict.WARNING)
        else:
            yield name, Flaw("missing-tensor", text)


def _is_cut_otherwise(module: StoredModule, original: Original) -> bool:
    """Loaders take experts in either form, and mlx-lm and llama.cpp have forms of their own."""
    word = last_word(module.name)
    has_two_forms = word in PARTS or word in WHOLES
    has_its_own = original.checkpoint.folder.architecture.is_of_mlx or original.converter
    return has_two_forms and "experts" not in module.name and not has_its_own


def _pieces(module: StoredModule, original: Original) -> Iterator[tuple[Place, str]]:
    """Its tensors as they would be with every stack and every fused matrix taken apart."""
    place = Place.of(module.name)
    word = last_word(place.path)
    experts = [place.expert]
    if last_word(parent_of(place.path)) == "experts" and place.expert is None:
        counts = (stored.shape[0] for stored in module.tensors.values() if len(stored.shape) > 2)
        experts = list(range(max(counts, default=original.folder.architecture.size("num_experts")))) or experts
    roles = list(module.tensors)
    if module.has_a_weight and "weight" not in roles:
        roles.append("weight")
    for role in roles:
        for part in PARTS.get(word, (word,)):
            yield from ((place.beside(part)._replace(expert=expert), role) for expert in experts)


def _is_covered(module: StoredModule, role: str, original: Original) -> bool:
    stored = module.tensors[role]
    if is_rebuilt(stored):
        return True
    if re.search(r"\b(pooler|seq_relationship)\b", module.name):
        return "ForMaskedLM" in str(original.checkpoint.folder.config.values.get("architectures"))
    if role == "bias" and is_head(module.name):
        return _has_a_twin(stored, [parent_of(module.name)], original)
    if role != "weight" or not (is_embedding(module.name) or is_head(module.name)):
        return False
    # Loaders fill it in from the tensor to which it is tied.
    checkpoint = original.checkpoint
    if checkpoint.folder.architecture.ties_embeddings is False and not original.folder.architecture.ties_embeddings:
        return is_embedding(module.name) and _has_a_twin(stored, filter(is_embedding, checkpoint.modules), original)
    if is_head(module.name):
        return not original.has_a_head_of_its_own and any(map(is_embedding, checkpoint.modules))
    kept = (name for name in checkpoint.modules if is_embedding(name) or is_head(name))
    return checkpoint.folder.architecture.ties_embeddings is not False and _has_a_twin(stored, kept, original)


def _has_a_twin(stored: Stored, kept: Iterable[str], original: Original) -> bool:
    present = (name for name in kept if name in original.checkpoint.modules)
    twins = (theirs.tensors.get(last_word(stored.name)) for theirs in map(original.module, present) if theirs)
    return any(twin and stored.holds_the_same_as(twin) for twin in twins)


def _is_beyond_the_layers(name: str, original: Original) -> bool:
    """The original's own loader does not read such a layer."""
    found = re.match(r"layers\.(\d+)\.", Place.of(name).path)
    return bool(found) and 0 < original.folder.architecture.size("num_hidden_layers") <= int(found[1])


def _was_made_for_text_alone(original: Original) -> bool:
    ours = original.checkpoint
    has_a_tower = not all(map(is_of_the_language_model, ours.modules))
    is_described = ours.folder.architecture.describes_a_vision_tower
    return "vision_config" in original.folder.config.values and not has_a_tower and not is_described
