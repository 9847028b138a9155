"""GGUF's types of block, as whole numbers under a scale and an offset.

The `gguf` package gives only values. So each block is decoded a second time with known codes in place of its own,
which shows its scales and offsets, and from those follow its codes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

from ....backends.spec import Recipe
from ....backends.spec.formats import Integers

_KEPT_BITS = str.maketrans("?x0123456789abcdef", "f7" + "0" * 16)
_SET_BITS = str.maketrans("?x", "00")
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)


@dataclass(frozen=True)
class Lattice:
    """Its codes name vectors of magnitudes, so no single one need be the nearest."""

    error: float
    """What llama.cpp leaves in normally distributed weights."""
    free_signs: int
    """How many of each 8 signs need not be the original's."""


@dataclass(frozen=True)
class BlockType:
    name: str
    bits: int
    run: int
    """How many values share a scale."""
    probe: str
    """A block in hexadecimal, with the known codes. `?` keeps a digit of the stored block, and `x` its low 3 bits."""
    known: tuple[int, ...]
    """The first code of each run in the probe, and the second too if the type has offsets."""
    halves: tuple[int, ...] = (0,)
    """The bytes at which its fp16 scales start."""
    steps: int = 0
    """Where each run's scale is a multiple of the block's: the largest multiple."""
    levels: tuple[int, ...] = ()
    """The codes that it has, if it lacks some."""
    lattice: Lattice | None = None
    refits: bool = False
    """Whether llama.cpp, given an importance matrix, fits a block's scale anew after it has made the codes."""

    @property
    def has_offsets(self) -> bool:
        return len(self.known) == 2

    @property
    def sizes(self) -> tuple[int, int]:
        """A block's values and bytes."""
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]]

    @cached_property
    def recipe(self) -> Recipe:
        width = 8 if self.levels or self.lattice else self.bits
        return Recipe.integers(width, "minmax" if self.has_offsets else "centered", f"1x{self.run}")

    @cached_property
    def element(self) -> Integers | None:
        if not self.levels:
            return None
        numbers = (*range(128), *range(-128, 0))
        return Integers(self.name, tuple(float(each) if each in self.levels else float("nan") for each in numbers))

    @cached_property
    def kept_bits(self) -> np.ndarray:
        """Those of a block's bytes that hold no codes."""
        return np.frombuffer(bytes.fromhex(self.probe.translate(_KEPT_BITS)), np.uint8)

    def values(self, blocks: np.ndarray) -> Tensor:
        """One run per row, from one block per row."""
        with np.errstate(all="ignore"):
            return torch.from_numpy(dequantize(blocks.reshape(1, -1), GGMLQuantizationType[self.name])).view(
                -1, self.run
            )

    def scales_and_offsets(self, blocks: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Columns, with one for each run."""
        probe = np.frombuffer(bytes.fromhex(self.probe.translate(_SET_BITS)), np.uint8)
        probed = self.values(blocks & self.kept_bits | probe)
        if not self.has_offsets:
            return probed[:, :1] / self.known[0], None
        scales = (probed[:, 1:2] - probed[:, :1]) / (self.known[1] - self.known[0])
        return scales, probed[:, :1] - self.known[0] * scales

    def usual_errors(self, x: Tensor) -> Tensor:
        """Each value's squared error, under scales that are made afresh with no search."""
        runs = x.view(-1, self.sizes[0] // self.run, self.run)
        squares = runs.square()
        sizes = squares.mean(dim=2, keepdim=True)
        least = sizes.amax(dim=1, keepdim=True) / (self.steps or 1) ** 2
        if self.lattice:  # Its codes have no zero, so a small run grows to the least scale of its block.
            errors = sizes.maximum(least) * self.lattice.error**2 + (least.sqrt() - sizes.sqrt()).clamp(min=0).square()
        else:
            errors = self._rounded(runs).sub_(runs).square_()
        if self.steps:  # A search may end a step away, which matters beside an outlier.
            peaks = squares.amax(dim=2, keepdim=True)
            errors = squares.mul_(
                (peaks.amax(dim=1, keepdim=True) / peaks / self.steps**2).nan_to_num(0).clamp(max=2) / 2
            ).add_(errors)
        return errors.reshape(x.shape)

    def _rounded(self, runs: Tensor) -> Tensor:
        least, greatest = runs.amin(dim=2, keepdim=True), runs.amax(dim=2, keepdim=True)
        lowest, largest = (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)
        if self.has_offsets:
            least = least.clamp(max=0) if self.steps else least
            scales, least = self._in_steps((greatest - least) / (largest - lowest)), self._in_steps(least)
            codes = ((runs - least) / scales).nan_to_num_(0).round_().clamp_(0, largest - lowest)
            return codes * scales + least
        extremes = torch.where(greatest > -least, greatest, least)
        if not self.levels:
            scales = self._in_steps(extremes / lowest)
            return (runs / scales).nan_to_num_(0).round_().clamp_(lowest, largest) * scales
        levels = torch.tensor(self.levels, dtype=torch.float32, device=runs.device)
        scales = self._in_steps(extremes / self.levels[0])
        nearest = torch.bucketize((runs / scales).nan_to_num_(0), (levels[1:] + levels[:-1]) / 2)
        return levels[nearest] * scales

    def _in_steps(self, scales: Tensor) -> Tensor:
        if not self.steps:
            return scales
        step = scales.abs().amax(dim=1, keepdim=True) / self.steps
        return (scales / step).nan_to_num_(0).round_() * step


def _probe(*parts: int | str) -> str:
    """A number stands for so many bytes that are kept."""
    return "".join("??" * part if isinstance(part, int) else part for part in parts)


def _zeros(count: int) -> str:
    return "00" * count


def _ends(count: int) -> str:
    """Bytes of the lowest and the highest codes in turn."""
    return "00ff" * (count // 2)


_TYPES = (
    BlockType("Q4_0", 4, 32, _probe(2, _zeros(16)), (-8,), refits=True),
    BlockType("Q5_0", 5, 32, _probe(2, _zeros(20)), (-16,), refits=True),
    BlockType("Q8_0", 8, 32, _probe(2, "01" * 32), (1,)),
    BlockType("Q4_1", 4, 32, _probe(4, _ends(16)), (-8, 7), (0, 2), refits=True),
    BlockType("Q5_1", 5, 32, _probe(4, _zeros(4), _ends(16)), (-16, -1), (0, 2), refits=True),
    BlockType("Q2_K", 2, 16, _probe(16, _ends(64), 4), (-2, 1), (80, 82), 15),
    BlockType("Q3_K", 3, 16, _probe(_zeros(96), 14), (-4,), (108,), 32),
    BlockType("Q4_K", 4, 32, _probe(16, _ends(128)), (-8, 7), (0, 2), 63),
    BlockType("Q5_K", 5, 32, _probe(16, _ends(160)), (-16, 15), (0, 2), 63),
    BlockType("Q6_K", 6, 16, _probe(_zeros(192), 18), (-32,), (208,), 128),
    BlockType("IQ4_NL", 4, 32, _probe(2, _zeros(16)), (-127,), levels=_IQ4),
    BlockType("IQ4_XS", 4, 32, _probe(8, _zeros(128)), (-127,), steps=32, levels=_IQ4),
    BlockType("MXFP4", 4, 32, _probe(1, "11" * 16), (1,), (), levels=_DOUBLED_E2M1),
    BlockType("NVFP4", 4, 16, _probe(4, "11" * 32), (1,), (), levels=_DOUBLED_E2M1),
    BlockType("TQ1_0", 2, 256, _probe(_zeros(52), 2), (-1,), (52,), levels=(-1, 0, 1)),
    BlockType("TQ2_0", 2, 256, _probe(_zeros(64), 2), (-1,), (64,), levels=(-1, 0, 1)),
    BlockType("IQ3_S", 3, 32, _probe(2, _zeros(104), 4), (1,), steps=31, lattice=Lattice(0.14, 0)),
    BlockType("IQ3_XXS", 3, 32, _probe(2, _zeros(64), "000000?0" * 8), (4,), steps=31, lattice=Lattice(0.18, 1)),
    BlockType("IQ2_S", 2, 16, _probe(2, _zeros(72), 8), (8,), steps=31, lattice=Lattice(0.25, 0)),
    BlockType("IQ2_XS", 2, 16, _probe(2, _zeros(64), 8), (8,), steps=31, lattice=Lattice(0.3, 1)),
    BlockType("IQ2_XXS", 2, 32, _probe(2, "00000000000000?0" * 8), (8,), steps=31, lattice=Lattice(0.34, 1)),
    BlockType("IQ1_M", 1, 16, _probe(_zeros(48), 8), (-7,), (), 15, lattice=Lattice(0.45, 8)),
    BlockType("IQ1_S", 1, 32, _probe(2, _zeros(32), "00x0" * 8), (-7,), steps=15, lattice=Lattice(0.49, 8)),
)
BLOCK_TYPES = {each.name: each for each in _TYPES}
