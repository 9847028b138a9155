"""Numbers and lists as a sentence has them."""

import math
import re
from collections.abc import Sequence

from .model import Verdict

# By cause, the harm that the decoded values of one output do not show.
_BEYOND_THE_VALUES = {
    "modifies-input": "the caller's tensor is overwritten",
    "stale-padding": "NaN in a GEMM, whenever the stale bytes are NaN",
    "fixed-seed": "errors add up from call to call",
    "repeated-noise": "errors add up, where they should cancel",
    "unseeded": "no run can be repeated",
    "not-a-power-of-two": "packed exponents are corrupted",
}


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(fraction: float) -> str:
    value = 100 * fraction
    if 0 < value < 0.01:
        return "<0.01%"
    return f"{value:.2f}%" if value < 10 else f"{value:.0f}%"


def share(part: int, whole: int) -> str:
    return percent(part / max(whole, 1))


def some(words: Sequence[str], most: int) -> str:
    rest = len(words) - most
    return ", ".join(words) if rest <= 0 else f"{', '.join(words[:most])} and {rest:,} more"


def natural_order(name: str) -> list[tuple[int, str]]:
    """A key under which layer 2 comes before layer 10."""
    return [(len(word) if word.isdigit() else 0, word) for word in re.split(r"(\d+)", name)]


def harm_in_words(harm: float | None, verdict: Verdict, cause: str = "") -> str:
    if verdict is Verdict.ERROR:
        return "no output"
    if cause in _BEYOND_THE_VALUES and not harm:
        return _BEYOND_THE_VALUES[cause]
    if harm is None:
        return "not measured"
    if harm == math.inf:
        return "NaN or Inf"
    if harm >= 9:
        return f"{harm + 1:.0f}x the error" if harm < 1000 else "over 1000x the error"
    return f"+{percent(harm)} error" if harm >= 5e-5 else "no more error"
