"""Backends from other packages: any `Quantizer`, named by an entry point or handed to an assertion."""

from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

from torch import Tensor

from .base import Backend, seed_torch
from .errors import one_line
from .machine.library import Availability
from .protocol import Quantizer
from .spec import Quantized, Recipe, Task

ENTRY_POINTS = "samebits.backends"

_MEMBERS = ("name", "device", "availability", "offers", "declines", "quantize")


class Plugin(Backend):
    """The one place that looks for a `Quantizer`'s optional members."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.name = quantizer.name
        self.device = quantizer.device
        self._quantizer: Any = quantizer

    def availability(self) -> Availability:
        return self._quantizer.availability()

    def offers(self, recipe: Recipe) -> bool:
        return self._quantizer.offers(recipe)

    def declines(self, task: Task) -> str | None:
        return self._quantizer.declines(task)

    def quantize(self, task: Task) -> Quantized:
        seed_torch(task)
        return self._quantizer.quantize(task)

    def decodes(self, recipe: Recipe) -> bool:
        if not hasattr(self._quantizer, "dequantize"):
            return False
        return not hasattr(self._quantizer, "decodes") or self._quantizer.decodes(recipe)

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        return self._quantizer.dequantize(task, quantized)

    def dialect(self, recipe: Recipe, device: str) -> Mapping[str, str]:
        return self._quantizer.dialect(recipe, device) if hasattr(self._quantizer, "dialect") else {}


class BrokenPlugin(Backend):
    """Stands for an entry point that failed to load, so that it is skipped with a reason and stops nothing."""

    device = "any"

    def __init__(self, name: str, reason: str) -> None:
        self.name = name
        self._reason = reason

    def availability(self) -> Availability:
        return Availability(reason=self._reason)

    def quantize(self, task: Task) -> Quantized:
        raise NotImplementedError(self._reason)


def as_backend(quantizer: Quantizer) -> Backend:
    return quantizer if isinstance(quantizer, Backend) else Plugin(quantizer)


@cache
def installed_plugins() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=ENTRY_POINTS)}


def load_plugin(name: str) -> Backend:
    try:
        quantizer = installed_plugins()[name].load()()
    except (Exception, SystemExit) as error:
        return BrokenPlugin(name, f"broken at import: {one_line(error)}")
    if missing := [member for member in _MEMBERS if not hasattr(quantizer, member)]:
        return BrokenPlugin(name, f"is not a Quantizer: it lacks {', '.join(missing)}")
    return as_backend(quantizer)
