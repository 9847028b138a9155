"""Why a GEMM's result is wrong. Diagnosis starts from what the judge has found, and changes no verdict."""

from collections.abc import Callable, Iterator

from ...diagnosis import unless_it_fails
from . import codes, memory, outputs, precision, scale_places, scale_values, terms
from .symptom import GemmFault, GemmSymptom

Finder = Callable[[GemmSymptom], GemmFault | None]


def find_fault(
    poisoned: GemmSymptom, clean: GemmSymptom | None, proven: list[GemmFault], searches: bool
) -> GemmFault | None:
    """`clean` is the same call without poison. A new fault is added to those that are `proven` of the kernel.

    Without `searches`, only those are tried.
    """
    found = None
    with unless_it_fails():
        found = clean and _find(poisoned, clean, proven, searches)
    if found and all(found.text != each.text for each in proven):
        proven.append(found)
    return found


def _find(poisoned: GemmSymptom, clean: GemmSymptom, proven: list[GemmFault], searches: bool) -> GemmFault | None:
    straying = next((fault for fault in proven if fault.strays), None)
    if not memory.is_the_same(poisoned.output, clean.output):
        fault = memory.unsteady(poisoned, clean)
        if fault:
            return straying if straying and fault.id in ("reads-beyond", "padding-leak", "idle-rows") else fault
    if not clean.count:
        return None
    if known := next((fault for fault in proven if fault.is_behind(clean)), None):
        return known
    if not searches:
        return None
    found = (finder(clean) for finder in _finders(clean, straying is not None))
    fault = next(filter(None, found), None) or memory.leak(poisoned, clean, must_mend=False)
    return fault or (None if straying else outputs.carried_sums(clean))


def _finders(symptom: GemmSymptom, reads_stray: bool) -> Iterator[Finder]:
    """What a reading proves comes before what an experiment alone does, which shows less."""
    yield from (memory.unwritten, codes.other_rule, precision.narrow_sums, precision.narrowing)
    if not symptom.is_gross:  # Any change to the operands may happen to hide an error in the last bits.
        yield from (codes.misdecoded_codes, outputs.constant_factor, outputs.slight_factor)
        return
    yield from (outputs.wrong_bias, outputs.other_expert, scale_values.wrong_power, scale_places.misread_places)
    yield from (codes.misread_codes, outputs.constant_factor, outputs.misplaced_outputs)
    if not reads_stray:  # A scale that is read from where there is none makes its terms vanish too.
        yield terms.miscounted_terms
    yield from (codes.misdecoded_codes, scale_values.zero_scales, codes.misused_zero_points)
    yield from (scale_places.misplaced_scales, scale_values.misused_scales, precision.saturating_sums)
    if not reads_stray:
        yield from (outputs.left_at_zero, codes.misplaced_codes)
    yield from (outputs.empty_experts, memory.kept_from_earlier_calls)
