"""A transform is a list of steps with error bounds. The reference takes them in floats, and the judge in intervals."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

ULP = 2.0**-23
"""The most that one float32 step is worth, relatively."""


class Operands(NamedTuple):
    """Whole rows of the input as a float64 matrix, and what else a transform may take."""

    x: Tensor
    weight: Tensor | None
    eps: float | None
    signs: Tensor | None
    run_axis: int


class KnownMistake(NamedTuple):
    """A common mistake in a transform, kept so that a report can show it by reproducing it."""

    cause: str
    text: str


class Arithmetic(ABC, Generic[Value]):
    """Float32 arithmetic that rounds to 16 bits after the steps that a placement lists."""

    def __init__(self, transform: "Transform", placement: str, input_dtype: torch.dtype) -> None:
        self._steps = transform.placements[placement].split()
        self._dtype = torch.bfloat16 if placement.startswith("bf16") else input_dtype

    def has(self, step: str) -> bool:
        return step in self._steps

    def rounds(self, step: str) -> bool:
        return self.has(step) and self._dtype != torch.float32

    def narrowed(self, step: str, exact: Tensor) -> Tensor:
        """Float64 values, rounded if the placement rounds after this step."""
        return self._round(exact, self._dtype) if self.rounds(step) else exact

    def after(self, step: str, value: Value) -> Value:
        return self.through(lambda each: self.narrowed(step, each), value) if self.rounds(step) else value

    @abstractmethod
    def _round(self, exact: Tensor, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def number(self, exact: Tensor, error: Tensor | None = None) -> Value:
        """The result of a step whose true value is `exact`, and which a kernel may miss by `error`."""

    @abstractmethod
    def times(self, left: Value, right: Value) -> Value: ...

    @abstractmethod
    def through(self, monotone: Callable[[Tensor], Tensor], value: Value, ulps: float = 0) -> Value:
        """The result of a float64 function, which a kernel may miss by so many float32 steps."""


class Floats(Arithmetic[Tensor]):
    """Each step is correctly rounded, and so the same on every device."""

    def _round(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        return exact.float().to(dtype).double()

    def number(self, exact: Tensor, error: Tensor | None = None) -> Tensor:
        return exact.float()

    def times(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def through(self, monotone: Callable[[Tensor], Tensor], value: Tensor, ulps: float = 0) -> Tensor:
        return monotone(value.double()).float()


class Transform(ABC):
    operands: tuple[str, ...] = ()
    halves = 1
    """How many of the input's columns give one of the output's."""
    placements: ClassVar[Mapping[str, str]]
    """The valid ways to compute it, likeliest first, each with the steps after which it rounds.

    T rounds to the input's dtype. The first is the reference's.
    """
    step_names: ClassVar[Mapping[str, str]]
    """For a report: what each step rounds or, for one of the `methods`, what a kernel does then."""
    methods: tuple[str, ...] = ()
    """Those among the steps that make it another formula, with wider bounds."""
    orders: tuple[str, ...] = ()
    """Those among the steps that multiply another pair of factors first, and round that."""
    known_mistakes: ClassVar[Mapping[str, KnownMistake]]
    stressed_by: str
    """The case family that aims at the transform itself."""

    @abstractmethod
    def compute(self, arithmetic: Arithmetic[Value], given: Operands, mistake: str | None = None) -> Value: ...

    def product(self, arithmetic: Arithmetic[Value], step: str, first: Value, second: Value, last: Value) -> Value:
        """The first two factors are multiplied in `step`, unless the placement pairs one of them with the last."""
        with_first, with_second = self.orders
        if arithmetic.has(with_first):
            step, second, last = with_first, last, second
        elif arithmetic.has(with_second):
            step, first, last = with_second, last, first
        pair = arithmetic.after(step, arithmetic.times(first, second))
        return arithmetic.after("product", arithmetic.times(pair, last))

    def in_words(self, placement: str) -> str:
        """What a kernel with that placement does. The sentence has no subject."""
        steps = self.placements[placement].split()
        clauses = [self.step_names[step] for step in steps if step in self.methods]
        rounded = [self.step_names[step] for step in steps if step not in self.methods]
        if not rounded:
            return ", and ".join([*clauses, "keeps every step in float32 until it quantizes"])
        listed = " and ".join(filter(None, (", ".join(rounded[:-1]), rounded[-1])))
        dtype = "bf16, whatever the input's dtype," if placement.startswith("bf16") else "the input's dtype"
        return ", and ".join([*clauses, f"rounds {listed} to {dtype} before it quantizes"])

    def is_loose(self, placement: str) -> bool:
        return any(method in self.placements[placement].split() for method in self.methods)

    def order_of(self, placement: str) -> str | None:
        return next((step for step in self.placements[placement].split() if step in self.orders), None)

    def earlier_values(self, given: Operands) -> Mapping[str, Tensor]:
        """What a kernel may take its amax from by mistake."""
        return {"the input": given.x}
