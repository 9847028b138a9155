"""The rotations that a compressed-tensors config declares, and the matrices that are stored for them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...reports.model import Verdict
from .flaws import Flaw, setting_named
from .folder import Folder, Module
from .names import is_embedding, last_word, parent_of, spellings
from .settings import Settings
from .stored import FLOATS

_TYPES = ("hadamard", "random-hadamard", "random-matrix")
_RUNNING = ("input", "output", "q_attn", "k_cache")
"""The locations at which the model applies a matrix as it runs. Those of the others are folded into weights."""
_LOCATIONS = (*_RUNNING, "weight_input", "weight_output")


@dataclass(frozen=True)
class Rotation:
    """One use of a scheme. All of a scheme's uses share a matrix of each size."""

    scheme: str
    type: str
    block: int | None
    """None where one matrix spans the whole axis."""
    is_permuted: bool
    location: str
    inverse: bool
    targets: tuple[str, ...]
    ignore: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        """Whether the config alone gives the matrix, which is then Sylvester's."""
        return self.type == "hadamard" and not self.is_permuted

    @property
    def is_hadamard(self) -> bool:
        return self.type != "random-matrix"

    def applies_to(self, module: str) -> bool:
        return _matches(self.targets, module) and not _matches(self.ignore, module)


class Rotations:
    def __init__(self, folder: Folder, settings: Settings) -> None:
        """`settings` is the `transform_config`."""
        self._declared = list(_declared_in(settings.section("config_groups")))
        words = {f"{each.scheme}_{each.location}": each for each in self._declared if each.location in _RUNNING}
        self._stored = {name: module for name, module in folder.modules.items() if last_word(name) in words}
        self._uses = {name: words[last_word(name)] for name in self._stored}
        self._shared = {
            (self._uses[name].scheme, side): module for name, module in self._stored.items() if (side := _side(module))
        }

    def __bool__(self) -> bool:
        return bool(self._declared)

    def at(self, module: str, location: str) -> list[Rotation]:
        return [each for each in self._declared if each.location == location and each.applies_to(module)]

    def flaws(self) -> Iterator[tuple[str, Flaw]]:
        if running := dict.fromkeys(each.scheme for each in self._declared if each.location in ("input", "output")):
            text = f"the model is right only if its loader applies {' and '.join(running)} as it runs"
            flaw = Flaw("running-rotation", f"{text}. vLLM does so, and transformers does not", Verdict.WARNING)
            yield setting_named("transform_config"), flaw

    def holds_one(self, module: str) -> bool:
        """Whether the module is a stored matrix, which the original does not have."""
        return module in self._stored

    def stored_for(self, rotation: Rotation, module: str, size: int) -> Module | None:
        """A matrix that several modules share may be saved with only one of them."""
        own = self._stored.get(f"{module}.{rotation.scheme}_{rotation.location}")
        return own if own and _side(own) == size else self._shared.get((rotation.scheme, size))

    def flaws_of_stored(self, module: Module) -> Iterator[Flaw]:
        rotation = self._uses[module.name]
        size = _side(module)
        if not size or size != (rotation.block or size):
            yield Flaw("wrong-shape", f"it holds no square matrix of the size that {rotation.scheme} has in the config")
        elif rotation.is_hadamard and not is_orthogonal(matrix_in(module, rotation)):
            yield Flaw("damaged-state", f"it is no Hadamard matrix, as the config says that {rotation.scheme} is")
        for one, other in (("q_attn", "k_cache"), ("k_cache", "q_attn")):
            others = self.at(parent_of(module.name), other)
            if rotation.location == one and rotation.scheme not in (each.scheme for each in others):
                yield Flaw("uncancelled-rotation", f"the config applies {rotation.scheme} at {one}, and not at {other}")


def matrix_in(module: Module, rotation: Rotation) -> Tensor:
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


def _side(module: Module) -> int:
    """0 unless it holds a square matrix."""
    stored = module.tensors.get("weight")
    is_square = stored and stored.dtype in FLOATS and len(stored.shape) == 2 and stored.shape[0] == stored.shape[1]
    return stored.shape[0] if stored and is_square else 0


def _matches(patterns: tuple[str, ...], module: str) -> bool:
    its_class = "Embedding" if is_embedding(module) else "Linear"
    for pattern in patterns:
        if pattern.startswith("re:") and any(re.match(pattern[3:], name) for name in spellings(module)):
            return True
        if pattern == its_class or pattern in spellings(module) or pattern.endswith("Attention"):
            return True
    return False


def _declared_in(schemes: Settings) -> Iterator[Rotation]:
    for name in schemes.values:
        scheme = schemes.section(name)
        if (type := scheme.need("type", str)) not in _TYPES:
            raise scheme.unknown(f"the transform {type}", ", ".join(_TYPES))
        for use in scheme.sections("apply"):
            if (location := use.need("location", str)) not in _LOCATIONS:
                raise use.unknown(f"a transform at {location}", ", ".join(_LOCATIONS))
            yield Rotation(
                name,
                type,
                scheme.get("head_dim", int),
                bool(scheme.get("randomize", bool)),
                location,
                bool(use.get("inverse", bool)),
                tuple(use.patterns("targets")),
                tuple(use.patterns("ignore")),
            )
