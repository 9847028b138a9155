"""Which checks an input gets, and with which backends."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from ...cases.source import Source
from ..trials.compare import Compare
from ..trials.decode import Decode
from ..trials.jobs import Check, Description, Job, Step, Terms
from ..trials.judge_alone import JudgeAlone
from ..trials.round_trip import RoundTrip
from ..trials.vary import Vary
from .mode import Mode
from .plan import Item


def check_for(source: Source, backends: int, variation: str | None = None, require: str = "identical") -> Check:
    """The usual check for one backend, or for a pair."""
    if source.for_decoders:
        return Decode(judges_equal_bits=require == "valid")
    if variation:
        return Vary(variation)
    return Compare(judges_equal_bits=require == "valid") if backends == 2 else JudgeAlone()


def jobs_for(item: Item, backends: Sequence[Description], mode: Mode, known: Iterable[str] = ()) -> Iterator[Job]:
    """`known` holds the causes that known differences may excuse."""
    able = [backend for backend in backends if backend.info.reason is None and item.recipe in backend.offers]
    quantizers = [backend.info.spec for backend in able]
    decoders = [backend.info.spec for backend in able if item.recipe in backend.decodes]

    def groups(specs: Sequence[str]) -> Iterator[tuple[str, ...]]:
        if mode.alone:
            yield from combinations(specs, 1)
        is_for_pairs = not mode.alone or item.suite is None or item.suite.pairs_beside_the_judge
        if mode.pairs and is_for_pairs and not item.variation:
            yield from combinations(specs, 2)

    first = decoders if item.source.for_decoders else quantizers
    jobs = [[Step(check_for(item.source, len(specs), item.variation, mode.require), specs) for specs in groups(first)]]
    if item.decodes:
        jobs.append([Step(Decode(mode.require == "valid"), specs) for specs in groups(decoders)])
    if item.suite and item.suite.round_trip and (mode.alone or len(able) > 1):
        jobs.append([Step(RoundTrip(*item.suite.round_trip), (spec,)) for spec in decoders])
    terms = Terms(mode.require, frozenset((*mode.allow, *known)), item.paced)
    return (Job(item.recipe, item.source, tuple(steps), terms) for steps in jobs if steps)
