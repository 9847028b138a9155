"""What every input has in common, whether it is a seeded case or a tensor in a file."""

from abc import ABC, abstractmethod
from typing import Generic

from typing_extensions import TypeVar

from ..backends.gemm.product import AnyRecipe
from ..backends.spec import Recipe, Task

SMALL_INPUT = 2**19
"""Up to this many elements, threads cost more than they gain."""


RecipeT = TypeVar("RecipeT", bound=AnyRecipe, default=Recipe)
"""What is to be computed: a quantizer's recipe, or a GEMM's product."""
TaskT = TypeVar("TaskT", default=Task)


class NoInput(Exception):
    """A source has no input for this recipe, or on this machine. Its results are skips, with this as the reason."""


class Source(ABC, Generic[RecipeT, TaskT]):
    """Sources go to the worker, so they are small: frozen dataclasses that hold no tensor."""

    @property
    @abstractmethod
    def id(self) -> str: ...

    @abstractmethod
    def task(self, recipe: RecipeT, device: str) -> TaskT: ...

    @property
    def reach(self) -> str:
        """`ordinary`, `edge` or `extreme`. What the user brings is ordinary."""
        return "ordinary"

    @property
    def is_small(self) -> bool:
        """Whether it is known to be too small to gain from threads."""
        return False

    def model_shape(self, recipe: RecipeT) -> tuple[int, ...]:
        """For a seeded case with a model's values: its rows, its columns and its experts."""
        return ()

    @property
    def options(self) -> tuple[str, ...]:
        """Those that choose it on the command line, unless its id does."""
        return ()

    @property
    def for_decoders(self) -> bool:
        """Whether it stands for every code under every scale, and is not put to quantizers."""
        return False

    @property
    def follows_from_id(self) -> bool:
        """Whether its id gives the same bits on every machine, so that they need not be stored."""
        return False
