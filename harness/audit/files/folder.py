"""A model's folder as its headers describe it. Nothing in it is run, unpickled or written."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from ....backends.documents import read_json
from ....backends.errors import UsageError
from ....cases.model_folders import SINGLE_FILE, Index, index_of, safetensors_in, tensor_files
from ....reports.model import Verdict
from ..flaws import Flaw
from .architecture import Architecture
from .config import Config
from .names import last_word, module_and_role, parent_of
from .tensors import FLOATS, Stored, tensors_in

VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
"""The files that may hold a tokenizer's tokens. The first that is there counts."""
_WEIGHT_STATE = ("weight_packed", "blocks", "weight.", "qweight", "_weight_")
_WEIGHT_SCALES = ("weight_scale", "weight_global_scale", "scales", "scale_inv")
_ACTIVATIONS = ("act", "act_fn", "gelu_impl", "activation_fn")


@dataclass(frozen=True)
class StoredModule:
    name: str
    tensors: Mapping[str, Stored]
    """By role, such as `weight` or `input_scale`."""

    @property
    def size(self) -> int:
        return sum(stored.size for stored in self.tensors.values())

    @property
    def has_weight_scales(self) -> bool:
        return any(role.startswith(_WEIGHT_SCALES) for role in self.tensors) and not self.scales_an_activation

    @property
    def scales_an_activation(self) -> bool:
        """Whether it is an activation function to which AutoAWQ has given a factor for each channel."""
        return self.tensors.keys() == {"scales"} and last_word(self.name) in _ACTIVATIONS

    @property
    def has_a_weight(self) -> bool:
        return "weight" in self.tensors or self.is_quantized

    def has(self, role: str) -> bool:
        """A quantized weight may lie under another role."""
        return self.has_a_weight if role == "weight" else role in self.tensors

    @cached_property
    def is_quantized(self) -> bool:
        """By its tensors, whatever the config says."""
        if any(role.startswith(_WEIGHT_STATE) for role in self.tensors):
            return True
        weight = self.tensors.get("weight")
        return weight.dtype not in FLOATS if weight else self.has_weight_scales


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        self.config = Config.read_if_there(path / "config.json")
        self.files = _files(path)
        if (named := self.config.get("transformers_weights", str)) and not _names_them(path / named, self.files):
            problem = f"makes transformers load {named}, which audit does not read"
            raise self.config.broken("transformers_weights", problem)
        self.architecture = Architecture(self.config)
        self.hold([stored for file in self.files for stored in tensors_in(file)])

    def hold(self, listing: list[Stored]) -> None:
        self.listing = listing
        roles: dict[str, dict[str, Stored]] = defaultdict(dict)
        for stored in listing:
            module, role = self.module_and_role(stored)
            roles[module][role] = stored
        self.modules = {name: StoredModule(name, tensors) for name, tensors in roles.items()}
        self.children: dict[str, list[str]] = defaultdict(list)
        for name in self.modules:
            self.children[parent_of(name)].append(name)

    def module_and_role(self, stored: Stored) -> tuple[str, str]:
        return module_and_role(stored.name)

    def name_of(self, module: str) -> str:
        """As a report has it."""
        return module

    def in_its_own_words(self, text: str) -> str:
        return text

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """That of most of its plain weights, and so that in which its producer held the model."""
        sizes: Counter[str] = Counter()
        for module in self.modules.values():
            if (weight := module.tensors.get("weight")) and not module.is_quantized:
                sizes[weight.dtype] += weight.count
        return FLOATS.get(sizes.most_common(1)[0][0]) if sizes else None

    def gain_of(self, norm: str) -> torch.Tensor | None:
        """What a norm multiplies each channel by. None if the module holds no such vector."""
        stored = self.modules[norm].tensors.get("weight")
        if stored is None or stored.dtype not in FLOATS or len(stored.shape) != 1 or not stored.count:
            return None
        return stored.read().float() + self.architecture.norm_offset(norm)

    def index_flaws(self) -> Iterator[tuple[str, Flaw]]:
        """Each with its module's name."""
        for tensor, problem in self._index_problems():
            yield module_and_role(tensor)[0], Flaw("index-mismatch", f"{tensor} {problem}")
        index = self.path / f"{SINGLE_FILE}.index.json"
        if index.exists() and not index_of(self.path):
            text = f"it lists other files than {SINGLE_FILE}, which transformers loads and this audit has read"
            yield index.name, Flaw("index-mismatch", f"{text}; vLLM follows the index, so delete it", Verdict.WARNING)

    def _index_problems(self) -> Iterator[tuple[str, str]]:
        held: dict[str, Path] = {}
        for stored in self.listing:
            if stored.name in held:
                yield stored.name, f"is in both {held[stored.name].name} and {stored.path.name}"
            held[stored.name] = stored.path
        if index := index_of(self.path):
            listed = read_json(index, Index).weight_map
            paths = {file: self.path / file for file in set(listed.values())}
            for tensor, file in listed.items():
                if held.get(tensor) != paths[file]:
                    yield tensor, f"is not in {file}, where {index.name} has it"
            yield from ((tensor, f"is not listed in {index.name}") for tensor in held if tensor not in listed)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UsageError(f"{path}: {'is a file; give the folder that holds it' if path.exists() else 'no such folder'}")
    if not safetensors_in(path) and (inner := _models_within(path)):
        raise UsageError(f"{path}: holds no .safetensors file itself; give the folder {' or '.join(inner)}")
    files = tensor_files(path)
    if other := next((file for file in files if file.suffix != ".safetensors"), None):
        raise UsageError(f"{other}: audit reads only safetensors files")
    return files


def _names_them(file: Path, files: list[Path]) -> bool:
    return [file] == files or file == index_of(file.parent)


def _models_within(path: Path) -> list[str]:
    """The parts of a pipeline, or the snapshots in a cache's folder for a repository."""
    files = (*path.glob("*/*.safetensors"), *path.glob("snapshots/*/*.safetensors"))
    return [] if index_of(path) else sorted({str(file.parent) for file in files})
