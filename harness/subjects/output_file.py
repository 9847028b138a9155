"""One safetensors file with `x` and a kernel's output for it, from a kernel in any language."""

from dataclasses import dataclass
from pathlib import Path

from ...backends.base import Backend
from ...backends.errors import UsageError, parse_options
from ...backends.function import fake_remark, unread_keys
from ...backends.machine.library import Availability
from ...backends.native.options import FORM_OPTIONS, check_form, read_form
from ...backends.native.shapes import FormError
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.quantized import STORED_FIELDS
from ...backends.spec.task import OPERANDS, same_operands
from ...cases.source import Source
from ..stored.tensors import read_tensors
from .declarations import Sample, advice_for, find_declaration


@dataclass(frozen=True)
class FileInput(Source):
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def task(self, recipe: Recipe, device: str) -> Task:
        tensors, _ = read_tensors(self.path)
        return Task.restore(recipe, tensors, {}).to(device)


class OutputFile(Backend):
    """The file as a backend, which declines every input but its own. It takes a function's options for native forms."""

    device = "any"
    trusted = True
    replays = True

    def __init__(self, path: Path, options: str) -> None:
        self.name = str(path)
        self._form = read_form(parse_options(options, FORM_OPTIONS, "file"))
        self.declared_form = self._form
        self._tensors, _ = read_tensors(path)

    def availability(self) -> Availability:
        return Availability()

    def offers(self, recipe: Recipe) -> bool:
        check_form(self._form, recipe)
        try:
            task = Task.restore(recipe, self._tensors, {})
            if reason := task.unsupported():
                raise UsageError(f"x is no valid input: the recipe {reason}")
            self.quantize(task)
        except FormError as error:
            sample = Sample(Task.restore(recipe, self._tensors, {}), self._tensors)
            advice = advice_for(sample, find_declaration(self._form, [sample]))
            raise UsageError(f"{self.name}: {error}{advice}") from error
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error
        return True

    def declines(self, task: Task) -> str | None:
        own = Task.restore(task.recipe, self._tensors, {})
        return None if same_operands(own, task) else "has no output for this input"

    def quantize(self, task: Task) -> Quantized:
        return self._form.read(self._tensors, task)

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        ours = (*OPERANDS, *OPERANDS.values(), *STORED_FIELDS)  # A reproducer has more of these than a kernel's file.
        return unread_keys(self.name, self._tensors.keys() - ours, recipe) + fake_remark(self.name, self._tensors)
