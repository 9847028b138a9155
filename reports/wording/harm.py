"""Whether a finding matters: a grade, the data on which it shows, and what it does there."""

import math
import re
from typing import NamedTuple

from ..causes import NOISE, entry_for, without_variation
from ..findings import SERIOUS, Finding
from ..model import Reach, Verdict
from ..words import TWICE, added_error, fine_percent, listed
from . import gemms
from .inputs import input_in_words, where_alone

_UNMEASURABLE = 5e-5
"""Less added error than this is the noise of the measurement."""

_FAILURES = {"exception": "an exception", "crash": "a crash", "hang": "a hang"}


class _Harm(NamedTuple):
    data: str
    error: str


def harm_of(finding: Finding) -> str:
    if finding.cause.verdict is Verdict.ERROR:
        return _of_an_error(finding)
    if finding.example.is_of_a_gemm:
        return gemms.harm_of(finding)
    return _of_a_fault(finding) if finding.cause.backend else _of_a_difference(finding)


def harm_in_brief(finding: Finding) -> str:
    """For a list: what it does, and on what."""
    if _is_a_gemms_result(finding):
        return gemms.harm_in_brief(finding)
    if not finding.cause.backend:
        return f"{_what_differs(finding, most=1)} on {_data(finding)}"
    if finding.cause.verdict is Verdict.ERROR:
        failure = _FAILURES.get(without_variation(finding.cause.id), "no output")
        return f"{failure} on {'some ' if finding.reach is Reach.ORDINARY else ''}{_data(finding)}"
    if finding.fatal_on in (Reach.ORDINARY, Reach.EDGE):
        return f"NaN or Inf on {_data(finding, finding.fatal_on)}"
    if graver := _graver_on_edge_data(finding):
        return f"{graver.error} on {graver.data}"
    if finding.harm is None or finding.harm < _UNMEASURABLE:
        what = "a fault" if entry_for(finding.cause.id).harm else "wrong bits"
    else:
        what = _error(finding)
    if finding.share:
        return f"{what} in {fine_percent(finding.share)} of ordinary blocks"
    return f"{what} on {_data(finding)}"


def grade_of(finding: Finding) -> str:
    """In a word or a few. Where the catalogue says what a cause does, its first word is the grade."""
    if _is_a_gemms_result(finding):
        return gemms.grade_of(finding)
    if finding.cause.verdict is Verdict.EQUIVALENT:
        return "None for the values"
    if not finding.cause.backend and finding.reach is not Reach.ORDINARY and finding.ordinary:
        return "None on ordinary data"
    if finding.cause.backend and (own_words := entry_for(finding.cause.id).harm):
        return "Serious" if own_words.startswith("Serious") else re.split("[.,]", own_words)[0]
    grade = _measured_grade(finding)
    return f"{grade}, and only on extreme input" if finding.reach is Reach.EXTREME else grade


def _is_a_gemms_result(finding: Finding) -> bool:
    return finding.example.is_of_a_gemm and finding.cause.verdict is not Verdict.ERROR


def _of_an_error(finding: Finding) -> str:
    lead = entry_for(finding.cause.id).harm or f"{grade_of(finding)}. The call gives no output."
    return f"{lead} It happens on {_data(finding)}, as in the case {finding.example.case}."


def _of_a_fault(finding: Finding) -> str:
    own_words = entry_for(finding.cause.id).harm
    grade = _measured_grade(finding)
    # The error of one draw says little of noise.
    if own_words and (grade != "Serious" or finding.cause.id in NOISE.entries):
        return own_words if finding.example.variation else f"{own_words} It shows on {_data(finding)}."
    sentences = [own_words or f"{grade_of(finding)}.", f"On {_data(finding)}, {_what_blocks_get(finding)}."]
    sentences += filter(None, [where_alone(finding)])
    if finding.fatal_on not in (None, finding.reach):
        sentences.append(f"On {_data(finding, finding.fatal_on)}, values come back as NaN or Inf.")
    elif graver := _graver_on_edge_data(finding):
        sentences.insert(1, f"On {graver.data}, which real workloads have, the affected blocks have {graver.error}.")
    if finding.reach is Reach.EDGE and finding.ordinary:
        sentences.append("The ordinary cases did not show it, but real workloads have such input.")
    if grade in ("Slight", "None for accuracy") and finding.reach is not Reach.EXTREME:
        sentences.append("It matters if the bits must match another kernel's.")
    return " ".join(sentences)


def _of_a_difference(finding: Finding) -> str:
    extent = f"On {_data(finding)}, {_what_differs(finding)}."
    if finding.cause.verdict is Verdict.EQUIVALENT:
        return f"None, unless bytes are compared: both decode to the same values. {extent}"
    if finding.reach is Reach.EXTREME:
        return f"None, unless your data is extreme. {extent}"
    sentences = [f"{grade_of(finding)}.", extent, *filter(None, [where_alone(finding)])]
    if finding.harm and finding.harm >= _UNMEASURABLE:
        sentences.append(f"In those blocks, the worse of the two has {_error(finding)}.")
    return " ".join([*sentences, "It matters if the two must agree bit for bit."])


def _what_differs(finding: Finding, most: int = 2) -> str:
    """Where it is only a bound, that of the scales would suggest that every cause can change them."""
    if not finding.changes:
        return "the tensor's own scale or amax differs"
    changes = [
        f"{'' if change.is_exact else 'up to '}{fine_percent(change.share)} of the {change.field}"
        for change in finding.changes[: most if finding.changes[0].is_exact else 1]
    ]
    return f"{listed(changes)} differ"


def _measured_grade(finding: Finding) -> str:
    """docs/reports.md states these limits."""
    if finding.fatal_on in (Reach.ORDINARY, Reach.EDGE) or _graver_on_edge_data(finding):
        return "Serious"
    if finding.harm is None:
        return "Not measured"
    overall = finding.harm * finding.share if finding.share else 0.0
    in_its_blocks = finding.harm if finding.cause.backend else 0.0  # A valid choice may cost a rare block much.
    if in_its_blocks >= TWICE or overall >= SERIOUS:
        return "Serious"
    if in_its_blocks >= 0.1 or overall >= 0.01:
        return "Moderate"
    return "Slight" if finding.harm >= _UNMEASURABLE else "None for accuracy"


def _graver_on_edge_data(finding: Finding) -> _Harm | None:
    """For a fault that is mild on ordinary data and serious elsewhere."""
    if not finding.cause.backend or finding.reach is not Reach.ORDINARY or not finding.worst_on_edge_data:
        return None
    harm, result = finding.worst_on_edge_data
    if not (finding.harm or 0.0) < TWICE <= harm < math.inf:
        return None
    return _Harm(input_in_words(result, Reach.EDGE, finding.cause.id), f"up to {added_error(harm)}")


def _what_blocks_get(finding: Finding) -> str:
    blocks = f"{fine_percent(finding.share)} of the blocks" if finding.share else "the affected blocks"
    if finding.harm is None:
        return f"{blocks} are wrong"
    if finding.harm == math.inf:
        return f"{blocks} come back with NaN or Inf" if finding.share else "finite values come back as NaN or Inf"
    if finding.harm < _UNMEASURABLE:
        return f"{blocks} get the wrong bits, which are as close to the input as the right ones"
    return f"{blocks} have {_error(finding)} {'of' if finding.harm >= TWICE else 'than'} correct quantization"


def _error(finding: Finding) -> str:
    most = added_error(max(finding.harms))
    return most if finding.harm == math.inf or most == added_error(min(finding.harms)) else f"up to {most}"


def _data(finding: Finding, reach: Reach | None = None) -> str:
    reach = reach or finding.reach
    return input_in_words(finding.typical(reach), reach, finding.cause.id)
