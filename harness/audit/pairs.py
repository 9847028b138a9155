"""A weight beside its original."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .original import Original, Source
from .stored import FLOATS, Stored
from .weights import Part, Weight

_SAMPLE = 2**16
_NARROW = (torch.bfloat16, torch.float16)

CLEARLY = 0.7
"""An explanation must bring the error down to this share."""

Difference = Callable[[Part], Tensor]


@dataclass(frozen=True)
class Pair:
    weight: Weight
    source: Source
    sample_row: int = 0
    """A row that the sample holds."""

    def part(self, rows: range) -> Part:
        return self.weight.part(rows, self.source.read(rows))

    def parts(self) -> Iterator[Part]:
        return map(self.part, self.weight.runs())

    @cached_property
    def sample(self) -> Part:
        return self.part(next(rows for rows in self.weight.runs(_SAMPLE) if self.sample_row in rows))

    @cached_property
    def sample_error(self) -> float:
        return error_of([self.sample])

    @cached_property
    def ideal_error(self) -> float:
        """That of the sample when it is rounded to nearest."""
        return error_of([self.sample], lambda part: part.fresh - part.task.x)

    @property
    def close(self) -> float:
        """The largest error that a sound quantizer leaves. GPTQ's is up to twice that of rounding to nearest."""
        return min(max(4 * self.ideal_error, 0.1), 0.5)


def best_pair(weight: Weight, original: Original) -> Pair | None:
    """With the likeliest of its sources, unless another fits clearly better."""
    pairs = [Pair(weight, source) for source in original.sources(weight)]
    if len(pairs) < 2:
        return next(iter(pairs), None)
    best = min(pairs, key=lambda pair: pair.sample_error)
    return best if best.sample_error < CLEARLY * pairs[0].sample_error else pairs[0]


def plain_difference(ours: Stored, theirs: Stored) -> float:
    """The error of a tensor that is not quantized. It may have been cast to a narrower dtype, and back."""
    if ours.dtype not in FLOATS or theirs.dtype not in FLOATS:
        return 0.0
    errors = sizes = 0.0
    for piece in ours.pieces():
        values, other = ours.read(piece), theirs.read(piece)
        sizes += squares(other)
        if not any(torch.equal(values, other.to(dtype).to(values.dtype)) for dtype in (values.dtype, *_NARROW)):
            errors += squares(values.float() - other)
    return relative(errors, sizes)


def difference(part: Part) -> Tensor:
    return part.decoded - part.task.x


def error_of(parts: Iterable[Part], differ: Difference = difference) -> float:
    """The norm of the differences, over the original's."""
    errors = sizes = 0.0
    for part in parts:
        errors += squares(differ(part))
        sizes += squares(part.task.x)
    return relative(errors, sizes)


def squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values.float(), dim=-1).double().square().sum())


def relative(errors: float, sizes: float) -> float:
    """From two sums of squares."""
    if not errors:
        return 0.0
    return math.sqrt(errors / sizes) if sizes and math.isfinite(errors) else math.inf
