"""How a tensor stands to its original."""

from dataclasses import dataclass

from ....reports.model import Closeness
from ..files.names import last_word
from ..flaws import Flaw
from .changes import Scale, Turn
from .rows import OriginalRows


@dataclass(frozen=True)
class Comparison:
    closeness: Closeness | None = None
    detail: str = ""
    flaws: tuple[Flaw, ...] = ()
    error: float | None = None
    ratio: float | None = None
    """The error over that of rounding to nearest."""


def closeness_of(source: OriginalRows) -> Closeness:
    return Closeness.ROTATED if source.is_rotated else Closeness.SMOOTHED


def changes_in_words(source: OriginalRows) -> str:
    """Such as `rotated by R1, and scaled to match input_layernorm`."""
    words = []
    for verb, kind in (("rotated by", Turn), ("scaled to match", Scale)):
        if origins := dict.fromkeys(last_word(each.origin) for each in source.changes if isinstance(each, kind)):
            words.append(f"{verb} {' and '.join(origins)}")
    return ", and ".join(words)
