"""What the catalogue holds for a cause, and for a group of them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CauseEntry:
    meaning: str
    fix: str = ""
    """What to change. It is empty for a knob, whose values say that."""
    harm: str = ""
    """Whether it matters, where the error of one output's values does not tell. It starts with its grade."""
    background: str = ""
    """What a reader needs to know to see how it changes the output."""


@dataclass(frozen=True)
class CauseGroup:
    title: str
    shown_by: str
    """The experiment that must succeed before one of its causes is named."""
    entries: Mapping[str, CauseEntry]
    """By id."""
