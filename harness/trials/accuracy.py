"""Round-trip error: quantize with a backend, decode with the reference, and measure against the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...backends import reference
from ...backends.spec import Quantized, Recipe, Task
from ...backends.spec.grid import chunks
from ...cases.case import Case
from ...cases.source import NoInput, Source
from ...reports.model import BackendInfo
from .session import Session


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


def measure_accuracy(session: Session, info: BackendInfo, recipe: Recipe, sources: Sequence[Source]) -> list[Accuracy]:
    """One row per family, pooled over its cases, or per stored tensor."""
    subject = session.subject(info.spec, info.name)
    names = [source.family if isinstance(source, Case) else source.id for source in sources]
    totals = {data: torch.zeros(6, dtype=torch.float64) for data in names}
    reasons = dict.fromkeys(totals, "the tensor is empty")
    for data, source in zip(names, sources, strict=True):
        try:
            trial = session.trial(recipe, source)
        except NoInput as error:
            reasons[data] = str(error)
            continue
        if trial.outcome(subject).outputs:
            totals[data] += _sums(trial.task, trial.output(subject))
        else:
            reasons[data] = f"{subject.name} {trial.outcome(subject).why_none}"
    return [_row(recipe, data, total, reasons[data]) for data, total in totals.items()]


def _sums(task: Task, output: Quantized) -> Tensor:
    values = task.values.flatten()
    decoded = reference.dequantize(task, output).flatten()
    total = torch.zeros(6, dtype=torch.float64, device=values.device)
    for part in chunks(len(values), 1, values.device):
        x = values[part].double()
        error = (decoded[part] - x).abs()
        terms = (torch.ones_like(x), x != 0, error, torch.where(x != 0, error / x.abs(), 0), error.square(), x.square())
        total += torch.stack([term.sum(dtype=torch.float64) for term in terms])
    return total.cpu()


def _row(recipe: Recipe, data: str, total: Tensor, reason: str) -> Accuracy:
    count, nonzero, absolute, relative, squared, power = total.tolist()
    if not count:
        return Accuracy(str(recipe), data, skipped=reason)
    sqnr = float(10 * torch.log10(total[5] / total[4])) if power else math.nan
    return Accuracy(str(recipe), data, int(count), absolute / count, relative / max(nonzero, 1), squared / count, sqnr)
