"""Numbers and lists as a sentence has them."""

import math
import re
from collections.abc import Sequence

TWICE = 0.95
"""From this harm on, the error is twice what it should be, to two digits."""

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Tensor names and error text may hold anything. Control characters and line breaks are spelt out."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(fraction: float) -> str:
    value = 100 * fraction
    if 0 < value < 0.01:
        return "<0.01%"
    return f"{value:.2f}%" if value < 10 else f"{value:.0f}%"


def fine_percent(fraction: float) -> str:
    """With two digits, however small it is."""
    value = 100 * fraction
    if 0 < value < 1e-6:
        return f"{value:.1e}%"
    return f"{value:.{max(1 - math.floor(math.log10(value)), 0)}f}%" if value else "0%"


def share(part: int, whole: int) -> str:
    return percent(part / max(whole, 1))


def some(words: Sequence[str], most: int) -> str:
    rest = len(words) - most
    return ", ".join(words) if rest <= 0 else f"{', '.join(words[:most])} and {rest:,} more"


def listed(words: Sequence[str], most: int | None = 3) -> str:
    """As `some`, with "and" before the last."""
    if most is not None and len(words) > most:
        return some(words, most)
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def as_a_sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def natural_order(name: str) -> list[tuple[int, str]]:
    """A key under which layer 2 comes before layer 10."""
    return [(len(word) if word.isdigit() else 0, word) for word in re.split(r"(\d+)", name)]


def added_error(harm: float) -> str:
    """What blocks with that harm have, against correct quantization."""
    if harm == math.inf:
        return "NaN or Inf"
    if harm >= 1e6:
        return "millions of times the error"
    if harm >= 99:
        return f"{float(f'{harm + 1:.2g}'):,.0f} times the error"
    if harm >= 9:
        return f"{harm + 1:.0f} times the error"
    return f"{harm + 1:.1f} times the error" if harm >= TWICE else f"{fine_percent(harm)} more error"
