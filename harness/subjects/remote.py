"""`NAME,python=PATH`: a backend in another environment, to compare two versions of one library.

The far end needs torch, numpy, packaging and the library. It need not have samebits or msgspec, so this module
imports no report and reads no document.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import NoReturn

from ...backends import registry
from ...backends.base import Backend
from ...backends.errors import UsageError
from ...backends.function import FunctionBackend
from ...backends.machine.hardware import best_device
from ...backends.machine.library import Availability
from ...backends.registry import is_function
from ...backends.spec import Quantized, Task
from . import calls
from .caller import Caller
from .outcome import Failure, Outcome
from .worker import Watch, Worker, WorkerLost


class RemoteCaller(Caller):
    def __init__(self, spec: str, python: str) -> None:
        place = Path(python).expanduser()
        interpreter = shutil.which(place) or shutil.which(place / "bin" / "python")
        if interpreter is None:
            raise UsageError(f"python={python}: no such interpreter or environment")
        target, _, options = spec.partition(",")
        # A function's file may import what only the other environment has, so it is not imported here.
        stand_in = FunctionBackend.load(target, options, lambda *_: _elsewhere) if is_function(target) else None
        super().__init__(stand_in or registry.load(spec))
        self.name = f"{self.backend.name}@{Path(interpreter).absolute().parents[1].name}"
        self._worker = Worker(partial(_load, spec), python=interpreter)

    def availability(self) -> Availability:
        try:
            return self._worker.call(methodcaller("availability"))
        except WorkerLost as lost:
            return Availability(reason=f"its environment fails to start: {lost.last_words}")

    def quantize(self, task: Task, variation: str | None) -> Outcome:
        return self._forward(calls.quantize, task, variation)

    def dequantize(self, task: Task, quantized: Quantized) -> Outcome:
        return self._forward(calls.dequantize, task, quantized)

    def standalone(self, task: Task) -> None:
        """A script would run in this environment, with another version of the library."""

    def _forward(self, work: Callable[..., Outcome], task: Task, argument: object) -> Outcome:
        sent = work, replace(task), argument, task.x.is_cuda
        try:
            return self._call(task, lambda: self._worker.call(_on_a_device, *sent)).to(task.x.device)
        except WorkerLost as lost:
            return Outcome(failure=Failure(lost.cause, lost.text, lost.output))


def _elsewhere(*_: object) -> NoReturn:
    raise AssertionError("a function in another environment is called by its worker")


# These run at the far end, where tensors arrive on the CPU.


def _load(spec: str, watch: Watch) -> Backend:
    return registry.load(spec)


def _on_a_device(backend: Backend, work: Callable[..., Outcome], task: Task, argument: object, on_gpu: bool) -> Outcome:
    return work(backend, task.to(best_device() if on_gpu else "cpu"), argument)
