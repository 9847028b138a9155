"""What a backend does with NaN or Inf. There is no standard, so this is reported and not judged."""

import math

import torch

from ...backends.protocol import Quantized, Task
from ..judge import Evidence


def describe_policy(name: str, task: Task, output: Quantized) -> str:
    """Empty for finite input."""
    if task.amax.isfinite() or task.recipe.nested:
        return ""
    evidence = Evidence.of(task, output)
    evidence = evidence[(~evidence.blocks.finite).nonzero()[:64, 0]]
    special, decoded = ~evidence.blocks.x.isfinite(), evidence.decoded()
    kind = "NaN" if task.amax.isnan() else "Inf"
    reach = "tensor" if task.recipe.has_amax else "block"
    return (
        f"{name}, {task.recipe.family}: {kind} decodes to {_kinds(decoded[special])}, "
        f"and the rest of its {reach} to {_kinds(decoded[~special])}"
    )


def _kinds(values: torch.Tensor) -> str:
    finite = values[values.isfinite()]
    found = {"NaN": values.isnan().any(), "Inf": (values.abs() == math.inf).any()}
    found["numbers" if finite.any() else "zero"] = torch.tensor(len(finite) > 0)
    return " or ".join(name for name, present in found.items() if present) or "nothing"
