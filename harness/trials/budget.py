"""How a default run spends its time on a recipe: on larger cases while it passes, and on causes once it fails."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ...backends.spec import Recipe
from ...backends.spec.grid import round_up
from ...cases.case import Case
from ...cases.shapes import usual_shape
from ...reports.model import Reach, Result
from ..subjects.subject import Subject
from .jobs import Terms

_SECONDS_FOR_LARGE_CASES = {"fast": 4.5, "slow": 15.0}
_SECONDS_AFTER_A_FAILURE = {"fast": 7.0, "slow": 2.5}
_ROWS_OF_A_SLOW_KERNEL = 16
_ROWS_OF_A_PREFILL = 1024
_WIDER_SHAPES = ((128, 512), (256, 1024))
"""For a kernel that declines the usual shape."""
_BYTES_FOR_AN_ELEMENT = 100
"""What plain torch code and the judge need between them, at most."""

_WAY_ON = "--suite thorough runs it"


class Budget:
    def __init__(self, recipe: Recipe, device: str) -> None:
        self._recipe = recipe
        self._device = device
        self._per_element: dict[tuple[str, str], float] = {}
        """By operation and dtype, the least time that a whole step has taken on a model's values."""
        self._prefills: dict[str, Case] = {}
        self._on_large_cases = 0.0
        self._on_failures = 0.0
        self._fails_on_ordinary_data = False
        self._hopeless: set[tuple[tuple[int, ...], str]] = set()
        """The shapes, with a dtype, that were tried in place of the usual one and declined."""

    def reason_to_leave_out(self, case: Case, operation: str, subjects: Sequence[Subject]) -> str | None:
        speed = "slow" if any(subject.pace.is_slow(self._recipe) for subject in subjects) else "fast"
        if self._on_failures > _SECONDS_AFTER_A_FAILURE[speed] or (self._fails_on_ordinary_data and not case.is_small):
            return f"not run, since the run has failed already; {_WAY_ON}"
        if not self._is_large(case, speed):
            return None
        if self._device == "cuda" and case.elements * _BYTES_FOR_AN_ELEMENT > _free_memory():
            return f"not run, for want of GPU memory; {_WAY_ON}"
        in_calls = sum(subject.pace.seconds_for(self._recipe, case.elements) for subject in subjects)
        seconds = max(in_calls, case.elements * self._per_element.get((operation, case.dtype), 0.0))
        if speed == "fast" and in_calls < _SECONDS_FOR_LARGE_CASES["slow"] and self._is_the_prefill(case, operation):
            seconds = min(seconds, _SECONDS_FOR_LARGE_CASES[speed] / 2)
        # No case takes more than half of what is left, so that one cannot crowd out all the shapes after it.
        elif 2 * seconds > _SECONDS_FOR_LARGE_CASES[speed] - self._on_large_cases:
            return f"not run, since it would take too long; {_WAY_ON}"
        self._on_large_cases += seconds
        return None

    def forms_of(self, case: Case, subjects: Sequence[Subject]) -> Iterator[Case]:
        """The case in the shapes to try, until one is not declined."""
        forms = [case]
        if case.shape == usual_shape(self._recipe):
            lighter = [subject.pace.lightened(case, self._recipe, _ROWS_OF_A_SLOW_KERNEL) for subject in subjects]
            rows, columns = case.shape
            wider = [(round_up(rows, height), round_up(columns, width)) for height, width in _WIDER_SHAPES]
            forms = [min(lighter, key=lambda each: each.elements), case, *(replace(case, shape=each) for each in wider)]
        for form in dict.fromkeys(forms):
            if form == case or (form.shape, form.dtype) not in self._hopeless:
                yield form
                if case.reach == Reach.ORDINARY:
                    self._hopeless.add((form.shape, form.dtype))

    def charge(self, case: Case, results: Sequence[Result], terms: Terms, seconds: float) -> None:
        failures = [cause for result in results for cause in result.causes if terms.fails(cause)]
        if failures:
            self._on_failures += seconds
            self._fails_on_ordinary_data |= any(cause.reach is Reach.ORDINARY for cause in failures)
        elif case.is_from_a_model and results[0].is_evidence and case.elements >= 2**16:
            kind = results[0].operation, case.dtype
            self._per_element[kind] = min(seconds / case.elements, self._per_element.get(kind, math.inf))

    def _is_the_prefill(self, case: Case, operation: str) -> bool:
        """One long prefill is run, however long the judge takes over it."""
        is_long = case.shape[-2] >= _ROWS_OF_A_PREFILL and case.shape[-1] >= 2048
        return is_long and self._prefills.setdefault(operation, case) == case

    def _is_large(self, case: Case, speed: str) -> bool:
        if speed == "slow":
            is_for_the_noise = case.family in ("fractions", "halves") and case.dtype == "bf16"
            return case.shape != usual_shape(self._recipe) and case.elements > 2**14 and not is_for_the_noise
        return case.is_from_a_model and not case.is_small


def _free_memory() -> int:
    """What torch has cached is free for this purpose."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
