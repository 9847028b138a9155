"""Everything that the harness asks of a backend, with defaults. A `Quantizer` from outside is wrapped at load."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .errors import parse_options
from .machine.hardware import missing_gpu
from .machine.library import Availability
from .native.form import NativeForm
from .spec import Quantized, Recipe, Task
from .spec.formats import DTYPE_NAMES
from .spec.offers import is_among


@dataclass(frozen=True)
class Standalone:
    """A backend's call as source text that needs nothing of ours."""

    source: str
    """Defines the function."""
    function: str
    operands: Mapping[str, Tensor]
    arguments: Mapping[str, Any]
    """Python literals."""
    form: NativeForm
    seed: int | None = None
    """For torch's generator, before each call."""


class Backend(ABC):
    name: str
    device: str
    """Where it wants its input: `cpu`, `cuda` or `any`."""
    offered: tuple[str, ...] = ()
    """The recipes that it implements on any hardware, written as `spec/offers.py` describes."""
    trusted = False
    """Whether it is known to leave its input alone and to keep no hold on its output, so that neither is copied."""
    replays = False
    """Whether its outputs were made earlier, and are read from a file."""
    takes_recipe = False
    """Whether it is a user's function that may well compute more recipes than the one that was named."""
    declared_form: NativeForm | None = None
    """For a user's function or file, whose options say it."""
    may_use_blackwell = True
    """Whether it has, or may have, code that only Blackwell runs."""
    draws_from_torch = False
    """Whether its stochastic rounding takes no seed of its own, and so relies on torch's generator."""
    hardware: str | None = None
    """Where its outputs were made, if that was on another machine."""

    @classmethod
    def with_options(cls, options: str) -> Self:
        """From the text that follows its name and a comma."""
        parse_options(options, (), cls.name)
        return cls()

    @abstractmethod
    def availability(self) -> Availability: ...

    def offers(self, recipe: Recipe) -> bool:
        return is_among(recipe, self.offered)

    def declines(self, task: Task) -> str | None:
        return task.unsupported() or self.cannot_run(task.recipe) or self.limits(task)

    def ruled_out(self) -> str | None:
        """Why it cannot run here, where that shows without importing anything. `availability` has the last word."""
        return missing_gpu() if self.device == "cuda" else None

    def cannot_run(self, recipe: Recipe) -> str | None:
        """Why this machine cannot run a recipe that it offers, whatever the input."""
        return None

    def limits(self, task: Task) -> str | None:
        """Which of its own conditions on shape and dtype the task breaks, if any."""
        return None

    @abstractmethod
    def quantize(self, task: Task) -> Quantized:
        """Raises NotImplementedError to decline."""

    def bare_call(self, task: Task) -> Any:
        """Its own call and nothing more, for timing and for capture in a graph."""
        return self.quantize(task)

    def canonical(self, returned: Any, task: Task) -> Quantized:
        """The canonical form of what `bare_call` returned."""
        return returned

    def decodes(self, recipe: Recipe) -> bool:
        """Whether it has a decoder for this recipe, which is one that it offers. By default, whether it has any."""
        return type(self).dequantize is not Backend.dequantize

    def declines_to_decode(self, task: Task) -> str | None:
        return self.declines(task)

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        """Float32 values in the input's shape."""
        raise NotImplementedError("has no dequantize function")

    def dialect(self, recipe: Recipe, device: str) -> Mapping[str, str]:
        """What it says of its own arithmetic. Diagnosis tests this before relying on it."""
        return {}

    def standalone(self, task: Task) -> Standalone | None:
        return None

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        """What a reader must know about how its outputs were made."""
        return ()


class NativeBackend(Backend):
    """One whose `bare_call` returns a dict of tensors in an arrangement of its own."""

    @abstractmethod
    def form(self, task: Task) -> NativeForm: ...

    @abstractmethod
    def bare_call(self, task: Task) -> Any: ...

    def canonical(self, returned: Any, task: Task) -> Quantized:
        return self.form(task).read(returned, task)

    def quantize(self, task: Task) -> Quantized:
        return self.canonical(self.bare_call(task), task)


def seed_torch(task: Task) -> None:
    """Before each call of a kernel that rounds at random."""
    if task.seed is not None:
        torch.default_generator.manual_seed(task.seed)
        if task.x.is_cuda:
            torch.cuda.manual_seed(task.seed)


def with_signs(task: Task, own: Tensor | float = 1) -> Tensor:
    """The input for a Hadamard kernel whose signs are fixed. Only sign bits are flipped, so nothing is lost."""
    assert task.signs is not None
    axis = task.recipe.run_axis
    flips = (task.signs * own).to(task.x.dtype).repeat(task.matrix.shape[axis] // len(task.signs))
    return (task.matrix * flips.unsqueeze(1 - axis)).reshape(task.x.shape)


def needs(
    task: Task, rows: int = 1, columns: int = 1, dtypes: tuple[torch.dtype, ...] = (), empty: bool = False
) -> str | None:
    """For `limits`: why a task breaks conditions on multiples, dtypes and emptiness, if it does."""
    if dtypes and task.x.dtype not in dtypes:
        return f"takes {' or '.join(DTYPE_NAMES[dtype] for dtype in dtypes)}, not {DTYPE_NAMES[task.x.dtype]}"
    if task.x.numel() == 0 and not empty:
        return "does not take an empty tensor"
    if task.grid.columns % columns:
        return f"needs columns in multiples of {columns}, not {task.grid.columns}"
    if task.grid.rows % rows:
        return f"needs rows in multiples of {rows}, not {task.grid.rows}"
    return None


class RecordedFailure(Exception):
    """Raised by a recording, for an input on which its backend failed."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause
