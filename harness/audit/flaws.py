"""What an audit finds in a module."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from ...reports.model import SETTINGS, Excerpt, Verdict
from .files.architecture import Architecture
from .weight import Slice


@dataclass(frozen=True)
class Flaw:
    id: str
    text: str
    verdict: Verdict = Verdict.WRONG
    blocks: int = 0
    excerpt: Excerpt | None = None
    """The first block that shows it."""

    def by_names_in(self, architecture: Architecture) -> "Flaw":
        """For a flaw that rests on what modules' names mean, which is only a guess in a model of another type."""
        if architecture.is_familiar:
            return self
        return replace(self, text=f"{self.text}, if its names mean what they do in Llama", verdict=Verdict.WARNING)

    def at(self, part: Slice, marks: Tensor) -> "Flaw":
        """`marks` has a row for each of the part's blocks."""
        blocks = int(marks.any(dim=1).sum())
        return replace(self, blocks=blocks, excerpt=part.shown(marks)) if blocks else self


class Unreadable(Exception):
    """A module's tensors do not make up a weight."""

    def __init__(self, *flaws: Flaw) -> None:
        self.flaws = flaws


def setting_named(key: str) -> str:
    """The name under which a setting has its result, as a module has."""
    return f"{SETTINGS}{key}"


def gathered(flaws: Iterable[Flaw]) -> list[Flaw]:
    """For each id, the first of the gravest, with the blocks of all."""
    found: dict[str, Flaw] = {}
    for flaw in flaws:
        if earlier := found.get(flaw.id):
            graver = flaw if flaw.verdict.rank > earlier.verdict.rank else earlier
            flaw = replace(graver, blocks=earlier.blocks + flaw.blocks)
        found[flaw.id] = flaw
    return list(found.values())
