"""The tensors that make up an output, under the names that functions return and files store."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Field:
    name: str
    per: Literal["element", "block", "group", "tensor"]
    """What it holds one value for. A group is a run of blocks whose scales a nested codebook quantizes together."""
    dtype: torch.dtype
    optional: bool = False
    derived: bool = False
    """Whether it is computed from other fields, and so is not asked of a backend."""

    @property
    def stage(self) -> str:
        """Its name in a report."""
        return self.name.replace("_", " ")


AMAX = Field("amax", "tensor", torch.float32, optional=True)
CODES = Field("codes", "element", torch.uint8)
BYTE_SCALES = Field("scales", "block", torch.uint8)
FLOAT_SCALES = Field("scales", "block", torch.float32)
NESTED_FIELDS = (
    Field("offset", "tensor", torch.float32),
    Field("scale_scales", "group", torch.float32),
    Field("scale_codes", "block", torch.uint8),
    Field("scales", "block", torch.float32, derived=True),
)
