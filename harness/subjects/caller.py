"""The way to a backend's code. This one calls it in this process; `remote.py` and emulation have others."""

from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from functools import cached_property, partial
from pathlib import Path

from ...backends.base import Backend, Standalone
from ...backends.function import FunctionBackend
from ...backends.machine import hardware
from ...backends.machine.library import Availability
from ...backends.spec import Quantized, Recipe, Task
from . import calls
from .interpreter import INTERPRETER_REMARK, NO_LAUNCH_REMARK
from .interpreter.wrappers import TAKES_ANOTHER_PATH, keeps_a_kernel_for_a_gpu
from .outcome import Outcome


class Caller:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        """For what can be asked without its library: its device, its offers and its dialect."""
        self.name = backend.name
        self.folder = Path.cwd()
        """The backend's current folder. It may change that, and the run's own paths still hold."""
        self._launches: Counter[Recipe] = Counter()
        """In Triton's interpreter, if that is in use."""

    def availability(self) -> Availability:
        return self.backend.availability()

    def cannot_run(self, recipe: Recipe) -> str | None:
        return self.backend.cannot_run(recipe)

    def declines(self, task: Task) -> str | None:
        return self.backend.declines(task)

    def quantize(self, task: Task, variation: str | None) -> Outcome:
        outcome = self._call(task, partial(calls.quantize, self.backend, task, variation))
        if outcome.outputs and outcome.launches == 0 and not self._launches[task.recipe] and self._keeps_a_kernel:
            return calls.needs_a_gpu(task, TAKES_ANOTHER_PATH)
        return outcome

    def dequantize(self, task: Task, quantized: Quantized) -> Outcome:
        return self._call(task, partial(calls.dequantize, self.backend, task, quantized))

    def standalone(self, task: Task) -> Standalone | None:
        return self.backend.standalone(task)

    def hardware(self, device: str) -> str:
        """Where its outputs are made, when it is called on `device`."""
        return self.backend.hardware or hardware.tag(device)

    def remarks(self, recipe: Recipe, device: str) -> tuple[str, ...]:
        """What a reader must know about how its outputs are being made. Each continues a sentence after its name."""
        if self._launches[recipe]:
            return (INTERPRETER_REMARK,)
        return (NO_LAUNCH_REMARK,) if recipe in self._launches and isinstance(self.backend, FunctionBackend) else ()

    @cached_property
    def _keeps_a_kernel(self) -> bool:
        """With `device=cpu`, its user has asked for the other path."""
        backend = self.backend
        if not isinstance(backend, FunctionBackend) or backend.device == "cpu" or hardware.has_gpu():
            return False
        return keeps_a_kernel_for_a_gpu(backend.function)

    def _call(self, task: Task, call: Callable[[], Outcome]) -> Outcome:
        with chdir(self.folder):
            outcome = call()
            self.folder = Path.cwd()
        if outcome.launches is not None:
            self._launches[task.recipe] += outcome.launches
        return outcome
