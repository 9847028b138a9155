"""What a task and an output have in common."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor


class HoldsTensors:
    """A base for dataclasses."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `change` applied to each of its tensors."""

        def visit(value: Any) -> Any:
            if value is None:
                return None
            if isinstance(value, Tensor):
                return change(value)
            if isinstance(value, HoldsTensors):
                return value.map(change)
            if isinstance(value, Mapping) and value:
                return {key: visit(item) for key, item in value.items()}
            return value

        record: Any = type(self)
        return record(*[visit(getattr(self, name)) for name in record.__dataclass_fields__])

    def tensors(self) -> list[Tensor]:
        """In the order in which `map` meets them."""
        found: list[Tensor] = []
        self.map(lambda tensor: found.append(tensor) or tensor)
        return found

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))
