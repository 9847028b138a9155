"""Round-trip error: quantize with a backend, decode with the reference, and measure against the input."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from ...backends import reference
from ...backends.spec.grid import chunks
from ...backends.spec.recipes import Recipe
from ...cases.case import Case, Source
from ..subjects.subject import Subject


@dataclass(frozen=True)
class Accuracy:
    recipe: str
    data: str
    """A case family, or a tensor's name."""
    elements: int = 0
    mean_absolute: float = math.nan
    mean_relative: float = math.nan
    """Of |error| / |x|, over the elements that are not zero."""
    mse: float = math.nan
    sqnr_db: float = math.nan
    skipped: str | None = None


def measure(subject: Subject, inputs: Iterable[tuple[Recipe, Source]]) -> Iterator[Accuracy]:
    """One row per recipe and family, pooled over its cases, or per recipe and stored tensor."""
    totals: dict[tuple[Recipe, str], torch.Tensor] = {}
    reasons: dict[tuple[Recipe, str], str] = {}
    for recipe, source in inputs:
        key = (recipe, source.family if isinstance(source, Case) else source.id)
        total = totals.setdefault(key, torch.zeros(6, dtype=torch.float64))
        try:
            total += _sums(subject, recipe, source)
        except NotImplementedError as error:
            reasons[key] = str(error)
    for (recipe, data), total in totals.items():
        count, nonzero, absolute, relative, squared, power = total.tolist()
        if not count:
            yield Accuracy(str(recipe), data, skipped=reasons.get((recipe, data), "the tensor is empty"))
            continue
        sqnr = float(10 * torch.log10(total[5] / total[4])) if power else math.nan
        yield Accuracy(
            str(recipe), data, int(count), absolute / count, relative / max(nonzero, 1), squared / count, sqnr
        )


def _sums(subject: Subject, recipe: Recipe, source: Source) -> torch.Tensor:
    task = source.task(recipe, subject.device)
    outcome = subject.quantize(task)
    if not outcome.outputs:
        raise NotImplementedError(f"{subject.name} {outcome.failure.text if outcome.failure else outcome.refusal}")
    values, decoded = task.values.flatten(), reference.dequantize(task, outcome.outputs[0]).flatten()
    total = torch.zeros(6, dtype=torch.float64, device=values.device)
    for part in chunks(len(values), 1, values.device):
        x = values[part].double()
        error = (decoded[part] - x).abs()
        terms = (torch.ones_like(x), x != 0, error, torch.where(x != 0, error / x.abs(), 0), error.square(), x.square())
        total += torch.stack([term.sum(dtype=torch.float64) for term in terms])
    return total.cpu()
