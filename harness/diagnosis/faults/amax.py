"""Why the tensor's amax, its scale, or a nested codebook's offset is wrong."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ....backends.spec import Quantized, Task
from ...judge.tensor_level import right_value, true_amax
from ...subjects.subject import Subject
from .. import Attribution, unless_it_fails
from . import experiments


def offset_fault(output: Quantized) -> Attribution:
    stored = float(output.fields()["offset"])
    text = f"the nested offset, {stored:.9g}, is not the mean of the block amaxes"
    return Attribution("offset", text) if math.isfinite(stored) else Attribution("offset-overflow", text)


def tensor_level_fault(subject: Subject, task: Task, output: Quantized, wrong: Mapping[str, Tensor]) -> Attribution:
    """For the first of the fields that the judge found wrong."""
    name, marked = next(iter(wrong.items()))
    stored = output.fields()[name]
    place = int(marked.nonzero()[0])
    given, right = (float(each.expand(len(marked))[place]) for each in (stored, right_value(task, name, stored)))
    fault = None
    with unless_it_fails():
        if experiments.is_racing(subject, task, output):
            fault = experiments.RACE
        elif experiments.feels_idle_rows(subject, task, output):
            fault = experiments.IDLE_ROWS
        elif len(marked) > 1 and task.recipe.has_amax and _is_the_whole_tensors(task, name, stored):
            fault = Attribution("shared-amax", "every row or expert is given the amax of the whole tensor")
        elif name != "amax":
            fault = _scale_cause(task, name, given, right, float(true_amax(task, stored).expand(len(marked))[place]))
        elif task.recipe.is_one_tensor:
            fault = _amax_cause(subject, task, given)
    if name == "amax":
        fault = fault or Attribution("unexplained-amax", "amax must be exact")
    fault = fault or Attribution("unexplained-tensor-scale", f"{name} must be what the recipe gives")
    return replace(fault, text=f"{fault.text}: it is {given:.9g}, and should be {right:.9g}")


def _is_the_whole_tensors(task: Task, name: str, stored: Tensor) -> bool:
    whole = right_value(task, name, stored.flatten()[:1])
    return bool(torch.isclose(stored.double(), whole, rtol=2.0**-7, atol=0).all())


def _scale_cause(task: Task, name: str, given: float, right: float, amax: float) -> Attribution | None:
    other = "global_scale" if name == "tensor_scale" else "tensor_scale"
    if math.isclose(given * right, 1, rel_tol=0.01):
        return Attribution("inverse-scales", f"{name} looks inverted; if that is meant, call it {other}")
    if not task.recipe.has_amax:
        return Attribution("given-scale", f"the {name} that comes back is not the recipe's")
    if amax == 0:
        return Attribution("zero-tensor", "a tensor of zeros is divided by its amax of 0", shows={"": "none"})
    encode = right if name == "global_scale" else 1 / right
    if encode > torch.finfo(task.x.dtype).max and given in (1, math.inf):
        text = "the tensor's scale is computed in the input's dtype, and overflows"
        return Attribution("tensor-scale-overflow", text)
    if given == 1:
        return _other_recipe(task, "none", "is 1")
    if given in (float(torch.tensor(right).bfloat16()), float(torch.tensor(right).half())):
        return Attribution("narrowed-scale", "the tensor's scale is rounded to 16 bits that are not the input's dtype")
    if 0 < given < math.inf and not math.isclose(given, right, rel_tol=2.0**-6):
        return _other_recipe(task, "given", "does not come from this tensor's amax")
    return None


def _other_recipe(task: Task, scale: str, what: str) -> Attribution:
    other = task.recipe.but(scale=scale)
    text = f"the tensor's scale {what}, as under {other}, which --recipe can say if it is meant"
    return Attribution("other-recipe", text, shows={"": str(other)})


def _amax_cause(subject: Subject, task: Task, stored: float) -> Attribution | None:
    true = float(task.amax)
    x = task.values

    def amax_of(other: Tensor) -> float | None:
        again = subject.output(task.with_input(other))
        return None if again is None or again.amax is None else float(again.amax)

    def is_signed() -> bool:
        """Signed zeros aside, the largest value of the negated tensor is then the true amax."""
        is_the_largest = stored in (float(x.max()), max(float(x.max()), 0.0))
        return is_the_largest and (task.recipe.transform is not None or amax_of(-x) in (true, None))

    numerator = task.recipe.numerator
    if true and any(abs(stored / scale - 1) < 1e-3 for scale in (numerator / true, true / numerator)):
        return Attribution("amax-is-scale", "amax holds the tensor's scale, not its largest magnitude")
    if stored > true and amax_of(torch.zeros_like(task.inputs)) == stored:
        return Attribution("stale-amax", "the tensor's amax is not reset between calls, as it stays the same for zeros")
    if stored in (float(task.amax.bfloat16()), float(task.amax.half())):
        return Attribution("narrowed-amax", "the tensor's amax is rounded to 16 bits")
    if stored < true and is_signed():
        return Attribution("signed-amax", "the tensor's amax is its largest value, not its largest magnitude")
    if (x.abs().float() == stored).any():
        return Attribution("partial-amax", "the tensor's amax misses part of the tensor")
    return None
