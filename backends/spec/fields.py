"""The tensors that make up an output, under the names that functions return and files store."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Field:
    name: str
    per: Literal["element", "block", "group", "tensor"]
    """What it holds one value for. A group is a run of blocks whose scales a nested codebook quantizes together.

    The tensor is each row under `scale=row`, and may be each expert.
    """
    dtype: torch.dtype
    optional: bool = False
    quiet: bool = False
    """Whether a comparison leaves it out when neither side exposes it."""
    derived: bool = False
    """Whether it is computed from other fields, and so is not asked of a backend."""

    @property
    def stage(self) -> str:
        """Its name in a report."""
        return self.name.replace("_", " ")


AMAX = Field("amax", "tensor", torch.float32, optional=True)
CODES = Field("codes", "element", torch.uint8)
INTEGER_CODES = Field("codes", "element", torch.int8)
ZERO_POINTS = Field("zero_points", "block", torch.int32)
VALUES = Field("values", "element", torch.float32)
SECOND_LEVEL = (
    Field("tensor_scale", "tensor", torch.float32, optional=True, quiet=True),
    Field("global_scale", "tensor", torch.float32, optional=True, quiet=True),
)
BYTE_SCALES = Field("scales", "block", torch.uint8)
FLOAT_SCALES = Field("scales", "block", torch.float32)
NESTED_FIELDS = (
    Field("offset", "tensor", torch.float32),
    Field("scale_scales", "group", torch.float32),
    Field("scale_codes", "block", torch.uint8),
    Field("scales", "block", torch.float32, derived=True),
)
