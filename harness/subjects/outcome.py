"""What comes back from a call of a backend, whatever it did."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...backends.errors import without_numbers
from ...backends.spec import Quantized


class BrokenContext(BaseException):
    """CUDA reports an error that will not go away, such as an illegal access. Only a new process helps."""


@dataclass(frozen=True)
class Failure:
    cause: str
    text: str
    detail: str = ""
    in_build: bool = False
    """Whether a kernel failed to compile, which no other input will change."""
    returned: Any = field(default=None, compare=False)
    """The output that could not be read."""
    advice: str = ""
    """It follows the text."""

    @property
    def shows(self) -> str | None:
        """What tells it from other failures with its cause. The way in which a process ends says too little."""
        if self.cause in ("exception", "output-form"):
            return without_numbers(self.text.removeprefix("it raised "))
        return None


@dataclass(frozen=True, eq=False)
class Outcome:
    outputs: tuple[Quantized, ...] = ()
    values: Tensor | None = None
    """What a decoder returned."""
    refusal: str | None = None
    failure: Failure | None = None
    modified_input: bool = False
    needs_gpu: bool = False
    """Whether that is the reason for its refusal."""
    launches: int | None = None
    """How many kernels ran in Triton's interpreter, if that is in use."""

    @property
    def why_none(self) -> str | None:
        """Why there is no output, if there is none."""
        return self.failure.text if self.failure else self.refusal

    def to(self, device: torch.device) -> "Outcome":
        values = None if self.values is None else self.values.to(device)
        return replace(self, outputs=tuple(output.to(device) for output in self.outputs), values=values)
