"""How a tensor stands to its original."""

from dataclasses import dataclass

from ....reports.model import Step
from ..flaws import Flaw
from ..names import last_word
from .changes import Scale, Turn
from .source import Source


@dataclass(frozen=True)
class Outcome:
    step: Step | None = None
    detail: str = ""
    flaws: tuple[Flaw, ...] = ()
    error: float | None = None
    ratio: float | None = None
    """The error over that of rounding to nearest."""


def step_of(source: Source) -> Step:
    return Step.ROTATED if source.is_rotated else Step.SMOOTHED


def changes_in_words(source: Source) -> str:
    """Such as `rotated by R1 and scaled to cancel input_layernorm`."""
    words = []
    for verb, kind in (("rotated by", Turn), ("scaled to match", Scale)):
        if origins := dict.fromkeys(last_word(each.origin) for each in source.changes if isinstance(each, kind)):
            words.append(f"{verb} {' and '.join(origins)}")
    return ", and ".join(words)
