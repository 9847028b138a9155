"""Faults in which a result depends on something besides its operands."""

from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor

from ....backends.gemm.arguments import Arguments, Poison
from ....cases.gemm.case import GemmCase
from ....cases.variations import VARIATIONS, ZeroedMemory, dirty_memory
from ..ways import Way
from .symptom import CLEAN, GemmFault, GemmSymptom, by_experiment

_LEAKS = {
    Poison.OUT: ("unwritten", "the result depends on what out held before the call: it is not written, or is added to"),
    Poison.IDLE: ("idle-rows", "idle rows, or the weights of experts without a row, reach the results of live rows"),
    Poison.PADDING: ("padding-leak", "the padding of the scales' layout reaches the results"),
    Poison.MARGINS: ("reads-beyond", "it reads past the end of a tensor, and what lies there reaches the results"),
}
NONDETERMINISTIC = GemmFault("nondeterministic", VARIATIONS["repeated"].text, lambda _: False)
_KEPT_BY_ADDRESS = GemmFault(
    "shared-state", "it keeps something from an earlier call whose operands had the same addresses", lambda _: False
)
_ZEROED = replace(CLEAN, memory=ZeroedMemory)
_REPEATS = 4

_unseen_widths = count(37)
"""In tiles of 128."""
_unseen_starts = count(16, 64)
"""In bytes. Allocators align their blocks to 64 bytes or more, so none starts at such an address."""


def is_the_same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def is_steady(symptom: GemmSymptom) -> bool:
    """Whether it gives the same result again and again, in memory that holds zeros."""
    calls = (symptom.subject.experiment(symptom.task, _ZEROED) for _ in range(_REPEATS))
    results = [each for each in calls if each is not None]
    return all(is_the_same(results[0], each) for each in results)


def unsteady(poisoned: GemmSymptom, clean: GemmSymptom) -> GemmFault | None:
    """For two calls whose results differ. None if both are wrong, and only the poison tells them apart."""
    if not is_steady(clean):
        return NONDETERMINISTIC
    if fault := unwritten(clean) or leak(poisoned, clean, must_mend=True):
        return fault
    again = poisoned.subject.experiment(poisoned.task)
    if again is not None and not is_the_same(again, poisoned.output):
        return NONDETERMINISTIC
    return None if clean.count else leak(poisoned, clean, must_mend=False)


def unwritten(symptom: GemmSymptom) -> GemmFault | None:
    def shows(symptom: GemmSymptom) -> bool:
        zeroed = symptom.subject.experiment(symptom.task, _ZEROED)
        dirty = symptom.subject.experiment(symptom.task, replace(CLEAN, memory=dirty_memory))
        return zeroed is not None and dirty is not None and bool((dirty.isnan() & ~zeroed.isnan()).any())

    text = "part of the result, or of a workspace, is never written and keeps what the allocator held"
    return by_experiment(symptom, shows, "unwritten", text)


def leak(poisoned: GemmSymptom, clean: GemmSymptom, must_mend: bool) -> GemmFault | None:
    """The place whose poison alone changes the result. With `must_mend`, the result without any must be valid.

    A wrong index may also stray beyond its tensor, and is then the better name for the fault.
    """
    if is_the_same(poisoned.output, clean.output):
        return None
    for place, (cause, text) in _LEAKS.items():
        if must_mend and clean.count and place is not Poison.OUT:
            continue
        result = clean.subject.experiment(clean.task, Way(poison=place))
        if result is not None and not is_the_same(result, clean.output):

            def shows(other: GemmSymptom, place: Poison = place) -> bool:
                result = other.subject.experiment(other.task, Way(poison=place))
                return result is not None and not is_the_same(result, other.output)

            return GemmFault(cause, text, shows)
    return None


def beyond_experiments(symptom: GemmSymptom, proven: list[GemmFault]) -> GemmFault | None:
    """A fault under which a result does not follow from its operands, so that experiments may seem to prove anything.

    Wrong results are put down to it once it is `proven`, although it may hide another.
    """
    if not proven and _is_kept_by_address(symptom):
        proven.append(_KEPT_BY_ADDRESS)
    return next((fault for fault in proven if fault in (NONDETERMINISTIC, _KEPT_BY_ADDRESS)), None)


def _is_kept_by_address(symptom: GemmSymptom) -> bool:
    """At addresses that the kernel has not met it is right, unless other values have gone through there first."""

    def move(start: int, arguments: Arguments) -> None:
        for name, tensor in list(arguments.tensors.items()):
            arguments.place(name, tensor, 0xFF, start=start // tensor.element_size())

    for variation in (None, "refilled") * _REPEATS:
        tried = symptom.tried(symptom.task, Way(variation, adjust=partial(move, next(_unseen_starts))))
        if tried is None or bool(tried.count) != bool(variation):
            return False
    return True


def kept_from_earlier_calls(symptom: GemmSymptom) -> GemmFault | None:
    """At a shape that the kernel has not met, the first of two cases is right and the second wrong, in either order."""
    m, _, k = symptom.task.shape
    kernel = symptom.subject.kernel(symptom.product)
    for seeds in ((1, 2), (2, 1)):
        shape = min(m, 128), 128 * next(_unseen_widths), min(k, 512)
        cases = (GemmCase("sums", shape, seed).fitted(symptom.product, kernel.needs(symptom.product)) for seed in seeds)
        first, second = (case.task(symptom.product, str(symptom.task.device)) for case in cases)
        if not (symptom.is_mended_by(first) and symptom.still_shows_in(second)):
            return None
    return GemmFault("shared-state", "it keeps something from an earlier call of the same shape", _ignores_new_operands)


def _ignores_new_operands(symptom: GemmSymptom) -> bool:
    """Such a fault ruins nearly every output."""
    return symptom.count > symptom.output.numel() / 4 or bool(torch.isnan(symptom.output).any())
