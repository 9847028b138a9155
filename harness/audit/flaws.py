"""What an audit finds in a module."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...reports.model import Closeness, Excerpt, Verdict


@dataclass(frozen=True)
class Flaw:
    id: str
    text: str
    verdict: Verdict = Verdict.WRONG
    blocks: int = 0
    excerpt: Excerpt | None = None
    """The first block that shows it."""


@dataclass(frozen=True)
class Comparison:
    """How a tensor stands to its original."""

    closeness: Closeness | None = None
    detail: str = ""
    flaws: tuple[Flaw, ...] = ()
    error: float | None = None
    ratio: float | None = None
    """The error over that of rounding to nearest."""


class Unreadable(Exception):
    """A module's tensors do not make up a weight."""

    def __init__(self, *flaws: Flaw) -> None:
        self.flaws = flaws


def setting_named(key: str, file: str = "config.json") -> str:
    """The name under which a setting has its result, as a module has."""
    return f"{file}: {key}"


def gathered(flaws: Iterable[Flaw]) -> list[Flaw]:
    """For each id, the first of the gravest, with the blocks of all."""
    found: dict[str, Flaw] = {}
    for flaw in flaws:
        if earlier := found.get(flaw.id):
            graver = flaw if flaw.verdict.rank > earlier.verdict.rank else earlier
            flaw = replace(graver, blocks=earlier.blocks + flaw.blocks)
        found[flaw.id] = flaw
    return list(found.values())
