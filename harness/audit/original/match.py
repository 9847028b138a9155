"""A quantized weight beside what it should hold."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ....backends import reference
from ....backends.spec import Recipe, Task
from ..gguf.weight import GgufWeight
from ..weight import Matrix, Slice, Weight
from .devices import moved, runs_on
from .rows import OriginalRows

_SAMPLE = 2**14
FIRST_LOOK = 2**16

CLEARLY = 0.7
"""An explanation must bring the error down to this share."""
CLOSE = 2.5
"""How many times the error of rounding to nearest a weight has at most, where a guess about it is right."""

Difference = Callable[[Slice], Tensor]


@dataclass(frozen=True)
class Match:
    weight: Weight
    source: OriginalRows
    device: str = "cpu"
    """Where it is measured. The samples that explain a fault stay on the CPU."""

    def part(self, rows: range) -> Slice:
        return self.weight.part(rows, self.source.expected_of(self.weight, rows))

    def parts(self) -> Iterator[Slice]:
        return map(self.on_device.part, runs_on(self.weight, self.device))

    @cached_property
    def band(self) -> int:
        """The rows among which one is held to be usual or not. A part has whole bands, on any device."""
        return len(next(self.weight.runs()))

    @cached_property
    def on_device(self) -> "Match":
        return Match(moved(self.weight, self.device), moved(self.source, self.device))

    def middle(self, elements: int) -> Slice:
        """The ends may be padding."""
        runs = list(self.weight.runs(elements))
        return self.part(runs[(len(runs) - 1) // 2])

    @cached_property
    def sample(self) -> Slice:
        return self.middle(_SAMPLE)

    @cached_property
    def sample_error(self) -> float:
        return usual_error(self.sample)

    @cached_property
    def sample_ideal(self) -> Tensor:
        return self.ideal(self.sample)

    @property
    def ideal_error(self) -> float:
        """That of the sample's median row, when it is rounded to nearest."""
        return median_ratio(self.measured.sample_ideal.sum(dim=1), self.measured.sample.x.square().sum(dim=1))

    @property
    def sample_ratio(self) -> float:
        """For the sample's median row, its error over that of rounding to nearest."""
        errors, ideal = self.measured.sample.difference.square(), self.measured.sample_ideal
        return median_ratio(errors.sum(dim=1), ideal.sum(dim=1))

    @property
    def measured(self) -> "Match":
        """Itself, with its samples on its device."""
        return self if self.device == "cpu" else self.on_device

    @property
    def close(self) -> float:
        """The largest error that a sound quantizer commonly leaves."""
        return min(CLOSE * self.ideal_error, 0.5)

    def uncertainty(self, part: Slice) -> Tensor | None:
        """How far each expected value may lie from the producer's own."""
        if self.source.is_exact:
            return None
        source = self.measured.source if part.x.is_cuda else self.source
        if self.weight.groups is None:
            return source.uncertainty(part.x, part.rows)
        order = part.weight.by_groups(torch.arange(self.weight.shape[1], device=part.x.device))
        return part.weight.by_groups(source.uncertainty(part.x[:, order.argsort()], part.rows))

    def ideal(self, part: Slice) -> Tensor:
        """Each element's squared error, if it is rounded to nearest under scales that are made afresh."""
        if isinstance(self.weight, GgufWeight):
            errors, least = self.weight.type.usual_errors(part.x), _least_of_integers(self.weight.type.bits)
        else:
            recipe = self.weight.format.recipe.without_nesting
            errors, least = self._errors_of_the_reference(part, recipe), _least_error(recipe)
        if (uncertainty := self.uncertainty(part)) is not None:
            errors += (uncertainty / 4).square()
        # An original may lie on a grid already, and the producer's grid need not be that one.
        sizes = part.x.abs()
        floor = sizes.clamp_(max=4 * sizes.mean(dim=1, keepdim=True)).mul_(least).square_()
        is_lucky = errors.sum(dim=1, keepdim=True) < floor.sum(dim=1, keepdim=True)
        return torch.where(is_lucky, errors.maximum(floor), errors) if is_lucky.any() else errors

    def _errors_of_the_reference(self, part: Slice, recipe: Recipe) -> Tensor:
        x = part.task.x
        # An integer grid for a whole tensor depends on extremes that may lie in another part.
        shares_a_grid = recipe.per_tensor and recipe.scheme == "integer"
        task = Task(recipe, torch.cat((x, self._extremes.to(x))) if shares_a_grid else x)
        errors = reference.dequantize(task, reference.quantize(task, {}))[: len(x)].sub_(part.x).square_()
        if part.offsets is None:
            return errors
        # A scale and an offset are rounded after their codes were made. In bf16 that is as much as 8 bits lose.
        amaxes = task.split(part.x).abs().amax(dim=1, keepdim=True)
        roundings = 2 * (amaxes * torch.finfo(self.weight.scale_dtype).eps / 5).square()
        return task.grid.join(task.split(errors) + roundings)

    @cached_property
    def _extremes(self) -> Tensor:
        """Two rows, of the least and of the greatest value."""
        ends = torch.stack([torch.stack(self.source.read(rows).aminmax()) for rows in self.weight.runs()])
        return torch.stack((ends.min(), ends.max()))[:, None].expand(2, self.weight.shape[1])


def _least_error(recipe: Recipe) -> float:
    """Less than rounding to nearest leaves in trained weights."""
    if recipe.scheme == "integer":
        return _least_of_integers(recipe.element.bits)
    return 0.07 if recipe.element.bits == 4 else 0.02


def _least_of_integers(bits: int) -> float:
    return 0.07 * 2.0 ** (4 - max(bits, 2)) if bits < 8 else 0.004


def difference(part: Slice) -> Tensor:
    return part.difference


def error_of(parts: Iterable[Slice], differ: Difference = difference) -> float:
    """The norm of the differences, over the original's."""
    errors = sizes = 0.0
    for part in parts:
        errors += squares(differ(part))
        sizes += squares(part.x)
    return relative(errors, sizes)


def usual_error(part: Slice, differ: Difference = difference) -> float:
    """That of the median row, since GPTQ may leave one row with more error than all the others have."""
    return median_ratio(differ(part).square().sum(dim=1), part.task.x.float().square().sum(dim=1))


def squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values.float(), dim=-1).double().square().sum())


def relative(errors: float, sizes: float) -> float:
    """From two sums of squares."""
    if not errors:
        return 0.0
    return math.sqrt(errors / sizes) if sizes and math.isfinite(errors) else math.inf


def median_ratio(errors: Tensor, ideal: Tensor) -> float:
    """From each row's sums of squares. A row of zeros that has stayed so says nothing."""
    ratios = (errors / ideal)[(errors != 0) | (ideal != 0)].nan_to_num(math.inf, math.inf)
    return math.sqrt(ratios.median()) if len(ratios) else 0.0


def misfit_of(matrix: Matrix, source: OriginalRows, rows: range | None = None) -> float:
    """For a matrix, quantized or not: the error in some rows, over the largest that a sound producer leaves."""
    rows = rows or next(matrix.runs(FIRST_LOOK))
    if isinstance(matrix, Weight):
        match = Match(matrix, source)
        part = match.part(rows)
        return relative(squares(difference(part)), CLOSE**2 * float(match.ideal(part).sum()))
    expected = source.expected_of(matrix, rows).float()
    return relative(squares(matrix.values(rows) - expected), squares(source.uncertainty(expected, rows)))
