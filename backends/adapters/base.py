"""What adapters share.

An adapter names a plain function that calls the library, and the form in which the bytes come back. That function
imports what it needs and uses nothing of ours, so its source doubles as a standalone reproducer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..machine.hardware import missing_gpu
from ..machine.library import Library
from ..native.form import NativeForm
from ..protocol import Availability, Quantized, Task
from ..reference import unsupported_input
from ..reference.dialects import Dialect
from ..reference.libraries import library_dialect
from ..spec.formats import DTYPE_NAMES
from ..spec.recipes import Recipe

FP8_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Call:
    """`function(x, **arguments)` returns a dict of tensors in `form`. The arguments are Python literals."""

    function: Callable[..., Mapping[str, Any]]
    arguments: Mapping[str, Any]
    form: NativeForm


class Adapter(ABC):
    name: str
    device: str
    library: Library
    capability: tuple[int, int] | None = None
    """The least compute capability on which any of its recipes runs."""
    options: tuple[str, ...] = ()
    """Its constructor's arguments, which follow its name on the command line."""

    def availability(self) -> Availability:
        return self.library.availability(missing_gpu(self.capability) if self.device == "cuda" else None)

    @abstractmethod
    def offers(self, recipe: Recipe) -> bool: ...

    @abstractmethod
    def call(self, task: Task) -> Call: ...

    def limits(self, task: Task) -> str | None:
        """The library's own conditions on hardware, shape and dtype."""
        return None

    def declines(self, task: Task) -> str | None:
        return unsupported_input(task) or self.limits(task)

    def operands(self, task: Task) -> dict[str, torch.Tensor]:
        """The tensors that the call takes, by argument name."""
        return {"x": task.x if task.recipe.scheme == "codebook" else task.matrix}

    def form(self, task: Task) -> NativeForm:
        return self.call(task).form

    def native(self, task: Task) -> Mapping[str, Any]:
        call = self.call(task)
        return call.function(**self.operands(task), **call.arguments)

    def quantize(self, task: Task) -> Quantized:
        return self.form(task).read(self.native(task), task)

    def dialect(self, recipe: Recipe, device: str) -> Dialect:
        """A first guess for diagnosis, which checks it against the output before relying on it."""
        return library_dialect(self.name, recipe, device)


def needs(
    task: Task, rows: int = 1, columns: int = 1, dtypes: tuple[torch.dtype, ...] = (), empty: bool = False
) -> str | None:
    """Why a task breaks a library's conditions on multiples, dtypes and emptiness, if it does."""
    if dtypes and task.x.dtype not in dtypes:
        return f"takes {' or '.join(DTYPE_NAMES[dtype] for dtype in dtypes)}, not {DTYPE_NAMES[task.x.dtype]}"
    if task.x.numel() == 0 and not empty:
        return "does not take an empty tensor"
    for name, count, step in (("columns", task.grid.columns, columns), ("rows", task.grid.rows, rows)):
        if count % step:
            return f"needs {name} in multiples of {step}, not {count}"
    return None
