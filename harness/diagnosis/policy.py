"""What a backend does with NaN or Inf. There is no standard, so this is reported and not judged."""

import torch

from ...backends.spec import Quantized, Task
from ..judge.evidence import Evidence


def describe_policy(name: str, task: Task, output: Quantized) -> str:
    """Empty for finite input."""
    if task.amax.isfinite() or output.nested_scales or task.inputs.isfinite().all():
        return ""
    evidence = Evidence.of(task, output)
    evidence = evidence[(~evidence.blocks.finite).nonzero()[:64, 0]]
    special = ~evidence.blocks.x.isfinite()
    decoded = evidence.results
    kind = "NaN" if task.inputs.isnan().any() else "Inf"
    reach = "block"
    if task.recipe.has_amax:
        reach = "row" if task.recipe["scale"] == "row" else "tensor"
    if task.recipe.transform and special.all():
        return f"{name}, {task.recipe.family}: {kind} and what the transform mixes with it decode to {_kinds(decoded)}"
    return (
        f"{name}, {task.recipe.family}: {kind} decodes to {_kinds(decoded[special])}, "
        f"and the rest of its {reach} to {_kinds(decoded[~special])}"
    )


def _kinds(values: torch.Tensor) -> str:
    finite = values[values.isfinite()]
    found = {"NaN": values.isnan().any(), "Inf": values.isinf().any()}
    found["numbers" if finite.any() else "zero"] = values.isfinite().any()
    return " or ".join(kind for kind, is_there in found.items() if is_there) or "nothing"
