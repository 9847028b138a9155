"""A matrix of GGUF's blocks, each of which holds its own scales."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ....backends.spec import Quantized, Task
from ..flaws import Flaw
from ..weight import Slice, Weight, WeightFormat
from .blocks import BlockType


@dataclass(frozen=True)
class GgufFormat(WeightFormat):
    type: BlockType = field(kw_only=True)

    @property
    def label(self) -> str:
        return self.type.name


@dataclass(frozen=True)
class GgufWeight(Weight):
    type: BlockType = field(kw_only=True)
    factor: float = 1.0
    """From the tensor `scale`, which multiplies the whole matrix."""
    has_swapped_nibbles: bool = False
    is_of_llama_cpp = True

    @property
    def on_a_lattice(self) -> bool:
        return bool(self.type.lattice)

    @property
    def shortest_loss(self) -> int:
        """llama.cpp gives up runs beside an outlier, or in columns of no importance, and never a whole block."""
        return self.type.sizes[0] if self.type.steps else super().shortest_loss

    @property
    def bits(self) -> int:
        return self.type.bits

    @property
    def has_fp16_scales(self) -> bool:
        return bool(self.type.halves)

    def blocks(self, rows: range) -> np.ndarray:
        """One per row, as bytes."""
        blocks = self.codes.read(rows).cpu().numpy().reshape(-1, self.type.sizes[1])
        if not self.has_swapped_nibbles:
            return blocks
        return np.where(self.type.kept_bits == 0, blocks >> 4 | blocks << 4, blocks)

    def code_bytes(self, rows: range) -> Tensor:
        return torch.from_numpy(self.blocks(rows)).view(len(rows), -1)

    def block_scales(self, rows: range) -> Tensor:
        return self.type.scales_and_offsets(self.blocks(rows))[0].view(len(rows), -1) * self.factor

    def part(self, rows: range, x: Tensor | None = None) -> Slice:
        """A run whose scale is zero has no codes that its values could show, and gets zeros."""
        device = torch.device("cpu") if x is None else x.device
        blocks = self.blocks(rows)
        values = self.type.values(blocks).to(device)
        scales, offsets = (None if each is None else each.to(device) for each in self.type.scales_and_offsets(blocks))
        assert scales is not None
        values = (values if offsets is None else values.sub_(offsets)).div_(scales)
        codes = values.nan_to_num_(0, 0, 0).round_().to(torch.int8).view(len(rows), -1)
        output = Quantized(codes, (scales * self.factor).view(len(rows), -1))
        task = Task(self.format.recipe, torch.zeros(()).expand(codes.shape) if x is None else x)
        part = Slice(self, rows, task, output, has_original=x is not None)
        return part if offsets is None else part.with_offsets((offsets * self.factor).view(len(rows), -1))

    def values(self, rows: range) -> Tensor:
        values = self.type.values(self.blocks(rows)).view(len(rows), -1).to(self.codes.stored.device)
        return values if self.factor == 1 else values * self.factor

    def misread(self) -> Iterator[tuple[Weight, Flaw]]:
        if self.type.bits == 4:
            yield replace(self, has_swapped_nibbles=True), Flaw("nibble-order", "nibbles are swapped")
