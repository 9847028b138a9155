"""The terms on which a plan is run and passes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...backends.errors import choose, comma_list
from ...cases.variations import VARIATIONS
from ...reports.causes import CAUSES, FAILURES, under_variation

ALL_CAUSES = (*CAUSES, *(under_variation(cause, name) for cause in FAILURES.entries for name in VARIATIONS))


@dataclass(frozen=True)
class Mode:
    """What a command does with a plan."""

    pairs: bool
    alone: bool
    require: str = "identical"
    allow: tuple[str, ...] = ()
    survey: bool = False
    """Whether backends take part only if they can. Otherwise one that cannot is a usage error."""
    required: Sequence[str] = ()
    """In a survey, the backends that must be tested."""
    named: Sequence[str] = ()
    """In a survey, those that must be tested if they offer any of its recipes."""
    excuses_known: bool = False
    """Whether known differences are expected failures, whose witnesses are run."""
    needs_evidence: bool = True
    """A replay does not: it passes once its finding is gone."""
    shard: tuple[int, int] = (0, 1)
    out: Path | None = None
    """Where reproducers go."""


def allowed_causes(typed: Iterable[str]) -> tuple[str, ...]:
    """What `--allow` names, in the catalogue's spelling."""
    return tuple(dict.fromkeys(choose(word, ALL_CAUSES, "cause") for word in comma_list(typed)))
