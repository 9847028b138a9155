"""`NAME,python=PATH`: a backend in another environment, to compare two versions of one library."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends import registry
from ...backends.errors import UsageError
from ...backends.machine.hardware import best_device
from ...backends.protocol import Availability, Quantized, Task, decodes, guessed_dialect
from ...backends.spec.recipes import Recipe
from . import calls
from .calls import Failure, Outcome
from .worker import Worker, WorkerLost


class Hosted:
    """The far end. It needs torch, numpy, packaging and the library, but not samebits."""

    def __init__(self, watch: object, spec: str) -> None:
        self._backend = registry.load(spec)

    def availability(self) -> Availability:
        return self._backend.availability()

    def quantize(self, task: Task, device: str, variation: str | None) -> Outcome:
        return calls.quantize(self._backend, task.to(device if device == "cpu" else best_device()), variation)

    def dequantize(self, task: Task, device: str, quantized: Quantized) -> Outcome:
        return calls.dequantize(self._backend, task.to(device if device == "cpu" else best_device()), quantized)


class RemoteBackend:
    def __init__(self, spec: str, python: str) -> None:
        path = shutil.which(Path(python).expanduser()) or shutil.which(Path(python).expanduser() / "bin" / "python")
        if path is None:
            raise UsageError(f"python={python}: no such interpreter or environment")
        self._local = registry.load(spec)  # Answers what does not depend on the library.
        self.name, self.device = f"{self._local.name}@{Path(path).absolute().parents[1].name}", self._local.device
        self._worker = Worker(f"{__name__}:Hosted", spec, python=path)

    def availability(self) -> Availability:
        try:
            return self._worker.call("availability")
        except WorkerLost as lost:
            return Availability(
                reason=f"its environment fails to start: {lost.output.rpartition('| ')[2] or lost.text}"
            )

    def offers(self, recipe: Recipe) -> bool:
        return self._local.offers(recipe)

    def decodes(self, recipe: Recipe) -> bool:
        return decodes(self._local, recipe)

    def declines(self, task: Task) -> str | None:
        return self._local.declines(task)

    def dialect(self, recipe: Recipe, device: str) -> Mapping[str, str]:
        return guessed_dialect(self._local, recipe, device)

    def quantize(self, task: Task) -> Quantized:
        raise NotImplementedError("is called through `forward`")

    dequantize = quantize

    def forward(self, method: str, task: Task, argument: Any) -> Outcome:
        try:
            return self._worker.call(method, replace(task), task.x.device.type, argument).to(task.x.device)
        except WorkerLost as lost:
            return Outcome(failure=Failure(lost.cause, lost.text, lost.output))
