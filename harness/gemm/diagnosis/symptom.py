"""A wrong result, and the two kinds of proof that can name its cause.

An experiment calls the kernel on changed operands, and asks whether the result is then valid. A reading is a wrong way
to compute the product. It must give every wrong output, and those of a second call under other scales too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ....backends.gemm.arguments import Poison
from ....backends.gemm.product import Product
from ....backends.gemm.task import GemmPart, GemmTask, Operand, Which
from ....backends.spec.formats import E4M3
from ....cases.gemm.case import GemmCase
from ....cases.gemm.dice import Dice
from ....cases.gemm.operands import with_any_mantissas
from ..judge import Expectation, expect
from ..subject import GemmSubject
from ..ways import Way

Sides = tuple[Which, ...]
"""One operand, or both."""

CLEAN = Way(poison=Poison.NOWHERE)
"""Without poison, a wrong read gives a number that says where it came from."""

_FEWEST_WRONG = 3
"""A reading may give fewer outputs than this by chance."""
_LAST_BITS = 2.0**-6
"""An error below this share of the result may be one of rounding."""


@dataclass(frozen=True)
class Reading:
    result: Callable[[GemmPart], Tensor]
    """In float64, without the bias."""
    is_slight: bool = False
    """Whether it is about the last bits. It must then give those, and not merely come near."""


def reading_of(sides: Sides, values: Callable[[Operand], Tensor], is_slight: bool = False) -> Reading:
    """That in which these operands have other values."""

    def result(part: GemmPart) -> Tensor:
        a, b = (values(part.operand(each)) if each in sides else part.operand(each).values for each in ("a", "b"))
        return a.double() @ b.double().T

    return Reading(result, is_slight)


@dataclass(frozen=True)
class GemmFault:
    id: str
    text: str
    is_behind: Callable[["GemmSymptom"], bool]
    """Whether it also accounts for another wrong result of the same kernel. That takes less proof than the first."""
    strays: bool = False
    """Whether it is a wrong index, which at some shapes lands in padding or beyond its tensor."""


@dataclass(frozen=True, eq=False)
class GemmSymptom:
    subject: GemmSubject
    task: GemmTask
    output: Tensor
    expectation: Expectation
    way: Way = CLEAN
    """That of its experiments."""

    @staticmethod
    def of(subject: GemmSubject, task: GemmTask, way: Way = CLEAN) -> "GemmSymptom | None":
        """From a new call, whose result may well be valid. None if that gives no result."""
        output = subject.experiment(task, way)
        if output is None:
            return None
        return GemmSymptom(subject, task, output, expect(task, subject.kernel(task.product).derives_scales))

    @property
    def product(self) -> Product:
        return self.task.product

    @property
    def parts(self) -> list[GemmPart]:
        """Those that have rows."""
        return [part for part in self.task.parts if part.a.rows]

    @cached_property
    def wrong(self) -> Tensor:
        return self.expectation.misses(self.output)

    @cached_property
    def count(self) -> int:
        return int(self.wrong.sum())

    @property
    def is_valid(self) -> bool:
        """And not for want of anything to get wrong."""
        return not self.count and self.expectation.is_tight and bool(self.expectation.exact.any())

    @property
    def is_gross(self) -> bool:
        """Whether some error is beyond the last bits of the wrong outputs' usual size."""
        exact = self.expectation.with_bias[self.wrong]
        return not (
            (self.output[self.wrong] - exact).abs() <= _LAST_BITS * exact.abs().clamp(min=exact.abs().median())
        ).all()

    @property
    def may_be_of_rounded_sums(self) -> bool:
        """Whether every error is in the last bits of the largest output, and so of a large partial sum."""
        exact = self.expectation.with_bias
        return bool(((self.output - exact)[self.wrong].abs() <= _LAST_BITS * exact.abs().max()).all())

    @cached_property
    def common_factor(self) -> float | None:
        """That by which the wrong outputs are off, if they are all off by one that is not near 1."""
        right = self.expectation
        given = self.output - (0 if right.bias is None else right.bias)
        is_telling = self.wrong & given.isfinite() & (right.exact != 0)
        if not is_telling.any():
            return None
        factor = float((given / right.exact)[is_telling].median())
        middle, room = right.exact * factor, (right.high - right.low + right.exact.abs() * 2.0**-8) * abs(factor)
        misses = replace(right, low=middle - room, high=middle + room).misses(self.output)
        return None if abs(factor - 1) < 2.0**-8 or (misses & self.wrong).any() else factor

    @cached_property
    def total(self) -> Tensor:
        """The sum of the magnitudes of each output's terms."""
        return torch.cat([part.a.values.abs() @ part.b.values.abs().T for part in self.parts])

    @cached_property
    def terms(self) -> int:
        """The most that an output has."""
        return max(int(((part.a.values != 0).float() @ (part.b.values != 0).float().T).max()) for part in self.parts)

    @cached_property
    def first(self) -> tuple[GemmPart, int, int]:
        """The first wrong output: its part, its row there, and its column."""
        row, column = self.wrong.nonzero()[0].tolist()
        for part in self.parts:
            if row < part.a.rows:
                break
            row -= part.a.rows
        return part, row, column  # pyright: ignore[reportPossiblyUnbound, reportPossiblyUnboundVariable]

    def tried(self, task: GemmTask, way: Way | None = None) -> "GemmSymptom | None":
        return GemmSymptom.of(self.subject, task, way or self.way)

    def is_mended_by(self, task: GemmTask) -> bool:
        tried = self.tried(task)
        return tried is not None and tried.is_valid

    def still_shows_in(self, task: GemmTask) -> bool:
        tried = self.tried(task)
        return tried is not None and tried.count > 0

    def proves(self, reading: Reading) -> bool:
        telling = self.count if reading.is_slight else int((self.wrong & self.output.isfinite()).sum())
        if telling < _FEWEST_WRONG or not self.follows(reading):
            return False
        witnesses = self.under_other_scales, self._rebalanced, self._as_sums
        return all(other._agrees_with(reading) for other in witnesses if other)

    def _agrees_with(self, reading: Reading) -> bool:
        if self.count:
            return self.follows(reading)
        return not self.expectation.misses(self._as_output(self._predicted(reading))).any()

    def follows(self, reading: Reading) -> bool:
        """Whether the reading gives the wrong outputs, and the right ones in the rectangle that those span.

        Zeros and NaN come of many faults, so where the wrong outputs are nothing else, it must give all outputs.
        """
        right = self.expectation
        predicted = self._predicted(reading)
        room = (self.terms + 16) * 2.0**-24 * self.total
        if not reading.is_slight:
            change = torch.minimum((predicted - right.exact).abs(), predicted.abs())
            room = room + (right.high - right.low) / 2 + change / 64
        elif right.is_exact:
            room = torch.zeros_like(room)
        misses = replace(right, low=predicted - room, high=predicted + room).misses(self.output)
        misses = torch.where(predicted.isfinite(), misses, self.output.isfinite())
        is_wrong_too = right.misses(self._as_output(predicted))
        if self.output[self.wrong].nan_to_num(0, 0, 0).any():
            is_wrong_too &= _from_first_to_last(self.wrong.any(1))[:, None] & _from_first_to_last(self.wrong.any(0))
        # Where a value is almost a tie, the kernel's float32 roundings may send it the other way.
        spare = self.count // 16 if reading.is_slight and not right.is_exact else 0
        return (
            int((misses & (self.wrong | is_wrong_too)).sum()) <= spare
            and int((is_wrong_too & self.wrong).sum()) >= 0.9 * self.count
        )

    def fault_if(self, reading: Reading, cause: str, text: str) -> GemmFault | None:
        if not self.proves(reading):
            return None
        return GemmFault(cause, text + self.limits_of(reading), lambda other: other.follows(reading))

    def limits_of(self, reading: Reading) -> str:
        """Words to follow a reading's own, if the kernel is right in rows or columns where the reading is not."""
        predicted = self.expectation.misses(self._as_output(self._predicted(reading)))
        limits = []
        for name, across in (("rows", 1), ("columns", 0)):
            span = _from_first_to_last(self.wrong.any(across))
            if not reading.is_slight and predicted.any(across)[~span].any():
                places = span.nonzero()[:, 0].tolist()
                limits.append(f"{name} {places[0]} to {places[-1]} of {len(span)}")
        return f", but only for {' and '.join(limits)}" if limits else ""

    def _predicted(self, reading: Reading) -> Tensor:
        return torch.cat([reading.result(part) for part in self.parts])

    def _as_output(self, values: Tensor) -> Tensor:
        bias = self.expectation.bias
        return (values if bias is None else values + bias).float().to(self.output.dtype)

    @cached_property
    def under_other_scales(self) -> "GemmSymptom | None":
        """Readings that agree under the case's scales, as many do under powers of two, part under these."""
        dice = Dice("other scales", self.task.device)

        def changed(operand: Operand, factor: float) -> Operand:
            if operand.tensor_scale is not None:
                return replace(operand, tensor_scale=operand.tensor_scale * factor)
            if operand.factor.dtype or operand.factor.scale_format is E4M3:
                return operand
            return replace(
                operand, scales=torch.where(operand.scales > 2.0**-120, operand.scales * factor, operand.scales)
            )

        def change(part: GemmPart) -> GemmPart:
            a = changed(part.a, 2.0 if not self.task.from_x else 0.5)
            a = a if self.task.from_x else with_any_mantissas(dice, a)
            return replace(part, a=a, b=with_any_mantissas(dice, changed(part.b, 0.25)))

        return self.tried(self.task.with_parts(change))

    @cached_property
    def _as_sums(self) -> "GemmSymptom | None":
        """For lone products, in which a rounded factor looks like a rounded result, and a layer's amax like its term.

        Wrong sums may come of a second fault, so those count only for a layer.
        """
        if self.terms > 1:
            return None
        task = self.task
        tokens = tuple(part.a.rows for part in task.parts) if task.product.experts else ()
        case = GemmCase("sums", task.shape, 0, task.from_x, tokens=tokens, idle=task.idle_rows)
        tried = self.tried(case.task(task.product, str(task.device)))
        return tried if tried and (tried.is_valid or task.from_x) else None

    @cached_property
    def _rebalanced(self) -> "GemmSymptom | None":
        """For tiny or huge results: the scales of `b` make up for that, which tells an operand's range from a sum's."""
        exponent = float(self.total[self.wrong].median().log2().round())
        if not self.product.b.is_quantized or self.product.b.scale_format is E4M3 or not 14 < abs(exponent) < 64:
            return None
        if not self.product.activation_dtype:
            return self.tried(self.task.with_operand("b", lambda b: replace(b, scales=b.scales * 2.0**-exponent)))
        # A weight's scale must stay within fp16, so a huge result is also cut down to its first term.
        one_term = self.task.with_operand("a", lambda a: a.zeroed((a.levels != 0).cumsum(1) > 1))
        scale = 2.0**-14 if exponent > 0 else 2.0**6
        return self.tried(one_term.with_operand("b", lambda b: replace(b, scales=torch.full_like(b.scales, scale))))


def _from_first_to_last(marks: Tensor) -> Tensor:
    return (marks.cumsum(0) > 0) & (marks.flip(0).cumsum(0).flip(0) > 0)


def by_experiment(
    symptom: GemmSymptom, shows: Callable[[GemmSymptom], bool], cause: str, text: str
) -> GemmFault | None:
    return GemmFault(cause, text, shows) if shows(symptom) else None


def names_of(sides: Sides) -> str:
    return " and ".join(sides)


def quantized_sides(product: Product) -> list[Sides]:
    """Each quantized operand alone, and then both."""
    sides: list[Sides] = [(which,) for which in ("b", "a") if getattr(product, which).is_quantized]
    return [*sides, ("a", "b")] if len(sides) == 2 else sides


def with_operands(task: GemmTask, sides: Sides, change: Callable[[Operand], Operand]) -> GemmTask:
    for which in sides:
        task = task.with_operand(which, change)
    return task
