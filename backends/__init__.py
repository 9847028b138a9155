"""Number formats, recipes, scale layouts, the `Quantizer` protocol and its implementations.

The names exported here are what a package needs to add a backend. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UsageError

if TYPE_CHECKING:
    from .protocol import Availability, Quantized, Quantizer, Task
    from .spec.recipes import Recipe

__all__ = ["Availability", "Quantized", "Quantizer", "Recipe", "Task", "UsageError"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".spec.recipes" if name == "Recipe" else ".protocol", __name__), name)
