"""The `Quantizer` protocol: all that a backend from another package has to implement."""

from typing import Protocol, runtime_checkable

from .machine.library import Availability
from .spec import Quantized, Recipe, Task


@runtime_checkable
class Quantizer(Protocol):
    """What every backend implements.

    It may also have `dequantize(task, quantized)`, which returns float32 values in the input's shape;
    `decodes(recipe)` if that covers only some recipes; and `dialect(recipe, device)`, a first guess for diagnosis.
    """

    name: str
    device: str
    """Where it wants its input: `cpu`, `cuda` or `any`."""

    def availability(self) -> Availability: ...

    def offers(self, recipe: Recipe) -> bool:
        """Whether it implements the recipe on any hardware. Must not import the library."""
        ...

    def declines(self, task: Task) -> str | None:
        """Why it cannot take this task here, if it cannot. May look at shape, strides and dtype, not at values."""
        ...

    def quantize(self, task: Task) -> Quantized:
        """Raises NotImplementedError to decline."""
        ...
