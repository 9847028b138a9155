"""Number formats, recipes, scale layouts, the `Quantizer` protocol and its implementations.

The names exported here are what a package needs to add a backend. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UsageError

if TYPE_CHECKING:
    from .machine.library import Availability
    from .protocol import Quantizer
    from .spec import Quantized, Recipe, Task

__all__ = ["Availability", "Quantized", "Quantizer", "Recipe", "Task", "UsageError"]

_MODULES = {
    "Availability": ".machine.library",
    "Quantized": ".spec.quantized",
    "Quantizer": ".protocol",
    "Recipe": ".spec.recipes",
    "Task": ".spec.task",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
