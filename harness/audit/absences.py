"""Modules that should be there and are not, by the config's counts and by what their siblings have."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from .checkpoint import Checkpoint
from .flaws import Flaw
from .names import common_name, last_word, layer_and_kind, parent_of, split_expert

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MOST_COUNTED = 4096


def absences(checkpoint: Checkpoint) -> Iterator[tuple[str, Flaw]]:
    """Each with the name that the module would have."""
    for name, text in (*_among_experts(checkpoint), *_among_layers(checkpoint)):
        yield name, Flaw("missing-tensor", text)


def _among_experts(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    lists: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for experts, number, part in filter(None, map(split_expert, checkpoint.modules)):
        lists[experts][number].add(part)
    stated = max(_count(checkpoint, key) for key in _EXPERT_COUNTS)
    # Where no list reaches the config's count, that one counts something else.
    expected = stated if any(stated - 1 in parts for parts in lists.values()) or len(lists) == 1 else 0
    for experts, parts in lists.items():
        usual = Counter(part for own in parts.values() for part in own)
        for number in range(min(max(expected, max(parts) + 1), _MOST_COUNTED)):
            if number not in parts:
                yield f"{experts}.{number}", "this expert has no tensors"
                continue
            for part in sorted(usual.keys() - parts[number]):
                if 2 * usual[part] >= len(parts):
                    yield f"{experts}.{number}.{part}", "it has no tensors, and the other experts have it"


def _among_layers(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    layers = [layer for layer in checkpoint.layers if common_name(parent_of(layer)) in ("layers", "h")]
    if not layers or checkpoint.folder.setting("block_configs"):  # There a layer may do nothing.
        return
    prefix = parent_of(layers[0])
    numbers = {int(last_word(layer)) for layer in layers}
    stated = _count(checkpoint, "num_hidden_layers") if min(numbers) < 2 else 0
    for number in range(0 if stated else min(numbers), max(stated, min(max(numbers), _MOST_COUNTED))):
        if number not in numbers:
            yield f"{prefix}.{number}", "this layer has no tensors"

    kinds = {layer: frozenset(layer_and_kind(each.name)[1] for each in checkpoint.layers[layer]) for layer in layers}
    quantized = {layer_and_kind(name)[1] for name, module in checkpoint.modules.items() if module.is_quantized}
    builds = Counter(kinds.values())
    for layer, own in kinds.items():
        fuller = [build for build, number in builds.items() if own < build and 2 * number >= len(layers)]
        if fuller and builds[own] == 1:
            for kind in sorted((min(fuller, key=len) - own) & quantized):
                yield f"{layer}.{kind}", "it has no tensors, and the other layers have it"


def _count(checkpoint: Checkpoint, key: str) -> int:
    stated = checkpoint.folder.setting(key)
    return min(stated, _MOST_COUNTED) if isinstance(stated, int) else 0
