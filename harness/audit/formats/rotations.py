"""The rotations that a compressed-tensors config declares, and the matrices that are stored for them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ....reports.model import Verdict
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import is_embedding, is_head, is_norm, last_word, parent_of, spellings
from ..files.tensors import FLOATS
from ..files.wiring import MIXERS
from ..flaws import Flaw, setting_named

_TYPES = ("hadamard", "random-hadamard", "random-matrix")
_COUNTERPARTS = {"input": "weight_input", "output": "weight_output", "q_attn": "k_cache", "k_cache": "q_attn"}
"""The locations at which the model applies a matrix as it runs, each with the one that takes it back."""
_LOCATIONS = (*_COUNTERPARTS, "weight_input", "weight_output")


@dataclass(frozen=True)
class Rotation:
    """One use of a scheme. All of a scheme's uses share a matrix of each size."""

    scheme: str
    is_hadamard: bool
    block: int | None
    """None where one matrix spans the whole axis."""
    is_plain: bool
    """Whether the config alone gives the matrix, which is then Sylvester's."""
    location: str
    inverse: bool
    targets: tuple[str, ...]
    ignore: tuple[str, ...]


class Rotations:
    def __init__(self, folder: Folder, settings: Config) -> None:
        """`settings` is the `transform_config`."""
        self._folder = folder
        self._declared = list(_declared_in(settings.section("config_groups")))
        words = {f"{each.scheme}_{each.location}": each for each in self._declared if each.location in _COUNTERPARTS}
        self._stored = {name: module for name, module in folder.modules.items() if last_word(name) in words}
        self._uses = {name: words[last_word(name)] for name in self._stored}
        self._shared = {
            (self._uses[name].scheme, side): module for name, module in self._stored.items() if (side := _side(module))
        }

    def __bool__(self) -> bool:
        return bool(self._declared)

    def at(self, module: str, location: str) -> list[Rotation]:
        def matches(patterns: tuple[str, ...]) -> bool:
            return any(_matches(pattern, module, self._class_of(module)) for pattern in patterns)

        here = (each for each in self._declared if each.location == location)
        return [each for each in here if matches(each.targets) and not matches(each.ignore)]

    def flaws(self) -> Iterator[tuple[str, Flaw]]:
        if running := dict.fromkeys(each.scheme for each in self._declared if each.location in ("input", "output")):
            text = f"the model is right only if its loader applies {' and '.join(running)} as it runs"
            flaw = Flaw("running-rotation", f"{text}. vLLM does so, and transformers does not", Verdict.WARNING)
            yield setting_named("transform_config"), flaw
        for name in self._possible_targets() if self._declared else ():
            for rotation in (each for place in _COUNTERPARTS for each in self.at(name, place)):
                if text := self._why_uncancelled(name, rotation):
                    applied = f"the config applies {rotation.scheme} at its {rotation.location}"
                    yield name, Flaw("uncancelled-rotation", f"{applied}, {text}")

    def _possible_targets(self) -> list[str]:
        """The weights, a head that is only tied among them, and the blocks that hold them."""
        modules = self._folder.modules
        names = [name for name, each in modules.items() if each.has_a_weight and name not in self._stored]
        head = ["lm_head"] if self._folder.architecture.generates_text and not any(map(is_head, names)) else []
        return list(dict.fromkeys([*names, *map(parent_of, names), *head]))

    def _class_of(self, name: str) -> str:
        """A file does not say, so the name must."""
        if name in self._folder.modules and self._folder.modules[name].has_a_weight:
            if is_embedding(name):
                return "Embedding"
            return "Norm" if is_norm(name) else "Linear"
        if is_head(name):
            return "Linear"
        return "Attention" if MIXERS.fullmatch(last_word(name)) else "Module"

    def _why_uncancelled(self, name: str, rotation: Rotation) -> str | None:
        other = _COUNTERPARTS[rotation.location]
        if rotation.scheme not in (each.scheme for each in self.at(name, other)):
            return f"and nothing at {other} takes it back"
        if is_head(name) and (name not in self._folder.modules or self._folder.architecture.ties_embeddings):
            return "and a head that is tied to the embedding cannot take it back"
        if not rotation.is_plain and all(scheme != rotation.scheme for scheme, _ in self._shared):
            return "and that random matrix is not stored"
        return None

    def holds_one(self, module: str) -> bool:
        """Whether the module is a stored matrix, which the original does not have."""
        return module in self._stored

    def stored_for(self, rotation: Rotation, module: str, size: int) -> StoredModule | None:
        """A matrix that several modules share may be saved with only one of them."""
        own = self._stored.get(f"{module}.{rotation.scheme}_{rotation.location}")
        return own if own and _side(own) == size else self._shared.get((rotation.scheme, size))

    def flaws_of_stored(self, module: StoredModule) -> Iterator[Flaw]:
        rotation = self._uses[module.name]
        size = _side(module)
        if not size or size != (rotation.block or size):
            yield Flaw("wrong-shape", f"it holds no square matrix of the size that {rotation.scheme} has in the config")
        elif rotation.is_hadamard and not is_orthogonal(matrix_in(module, rotation)):
            yield Flaw("damaged-state", f"it is no Hadamard matrix, as the config says that {rotation.scheme} is")


def matrix_in(module: StoredModule, rotation: Rotation) -> Tensor:
    """As it is applied. A Hadamard matrix is stored before it is permuted, and divided by the root of its size."""
    size = _side(module)
    matrix = module.tensors["weight"].read().view(size, size).float()
    if permutation := module.tensors.get("perm"):
        order = permutation.read().long().clamp(0, size - 1)
        matrix = matrix[order][:, order] if len(order) == size else torch.zeros_like(matrix)
    return matrix / math.sqrt(size) if rotation.is_hadamard else matrix


def is_orthogonal(matrix: Tensor) -> bool:
    """Tried on a few vectors, since the whole product may be large."""
    vectors = torch.randn(4, len(matrix), generator=torch.Generator().manual_seed(0))
    return bool((vectors @ matrix @ matrix.T - vectors).abs().max() < 1e-3)


def _side(module: StoredModule) -> int:
    """0 unless it holds a square matrix."""
    stored = module.tensors.get("weight")
    is_square = stored and stored.dtype in FLOATS and len(stored.shape) == 2 and stored.shape[0] == stored.shape[1]
    return stored.shape[0] if stored and is_square else 0


def _matches(pattern: str, module: str, its_class: str) -> bool:
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], name) for name in spellings(module))
    return pattern.endswith(its_class) or pattern in spellings(module)


def _declared_in(schemes: Config) -> Iterator[Rotation]:
    for name in schemes.values:
        scheme = schemes.section(name)
        if (type := scheme.need("type", str)) not in _TYPES:
            raise scheme.unknown(f"the transform {type}", ", ".join(_TYPES))
        for use in scheme.sections("apply"):
            if (location := use.need("location", str)) not in _LOCATIONS:
                raise use.unknown(f"a transform at {location}", ", ".join(_LOCATIONS))
            yield Rotation(
                name,
                type != "random-matrix",
                scheme.get("head_dim", int),
                not scheme.get("randomize", bool) and type == "hadamard",
                location,
                bool(use.get("inverse", bool)),
                tuple(use.patterns("targets")),
                tuple(use.patterns("ignore")),
            )
