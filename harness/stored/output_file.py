"""One safetensors file with `x` and a kernel's output for it, from a kernel in any language."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ...backends.errors import UsageError, parse_options
from ...backends.function import FORM_OPTIONS, check_form, declared_form
from ...backends.native.form import FormError
from ...backends.protocol import Availability, Quantized, Task
from ...backends.reference import unsupported_input
from ...backends.spec.formats import raw_bits
from ...backends.spec.recipes import Recipe
from ...cases.case import expert_tokens
from ...cases.files import open_safetensors, reading


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Every tensor, and the metadata."""
    with reading(path), open_safetensors(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "x" not in tensors:
            raise UsageError(
                f"{path}: has no tensor named x, the input; it has {', '.join(list(tensors)[:8]) or 'none'}"
            )
        return tensors, file.metadata() or {}


@dataclass(frozen=True)
class FileInput:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def task(self, recipe: Recipe, device: str) -> Task:
        tensors, _ = read_tensors(self.path)
        x = tensors["x"]
        return Task(recipe, x, expert_tokens(recipe, tuple(x.shape)), tensors.get("input_scales")).to(device)


class OutputFile:
    """The file as a backend, which declines every input but its own. It takes a function's options for native forms."""

    device, trusted = "any", True

    def __init__(self, path: Path, options: str) -> None:
        self.name, self.path = str(path), path
        self._form = declared_form(parse_options(options, FORM_OPTIONS, "file"))
        self._tensors, _ = read_tensors(path)

    def availability(self) -> Availability:
        return Availability()

    def offers(self, recipe: Recipe) -> bool:
        check_form(self._form, recipe)
        task = FileInput(self.path).task(recipe, "cpu")
        try:
            if reason := unsupported_input(task):
                raise FormError(f"x is no valid input: the recipe {reason}")
            self._form.read(self._tensors, task)
        except FormError as error:
            raise UsageError(f"{self.path}: {error}") from error
        return True

    def declines(self, task: Task) -> str | None:
        x = self._tensors["x"]
        same = (x.dtype, x.shape) == (task.x.dtype, task.x.shape) and torch.equal(raw_bits(x), raw_bits(task.x).cpu())
        return None if same else "has no output for this input"

    def quantize(self, task: Task) -> Quantized:
        return self._form.read(self._tensors, task)
