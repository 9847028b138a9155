"""Which checks an input gets, and with which backends."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from ...backends.gemm.kernel import Needs
from ...backends.gemm.product import Product
from ...cases.gemm.case import GemmCase
from ...cases.source import Source
from ..gemm.checks import CompareGemms, JudgeGemm
from ..stored.gemm_reproducer import GemmReproducer
from ..trials.compare import Compare
from ..trials.decode import Decode
from ..trials.jobs import AnyJob, Description, Job, Step, Terms
from ..trials.judge_alone import JudgeAlone
from ..trials.round_trip import RoundTrip
from ..trials.vary import Vary
from .mode import Mode
from .plan import Item


def check_for(source: Source[Any, Any], backends: int, variation: str | None = None, require: str = "identical") -> Any:
    """The usual check for one backend, or for a pair."""
    if isinstance(source, GemmCase | GemmReproducer):
        return CompareGemms() if backends == 2 else JudgeGemm(variation)
    if source.for_decoders:
        return Decode(judges_equal_bits=require == "valid")
    if variation:
        return Vary(variation)
    return Compare(judges_equal_bits=require == "valid") if backends == 2 else JudgeAlone()


def jobs_for(
    item: Item[Any], backends: Sequence[Description], mode: Mode, known: Iterable[str] = ()
) -> Iterator[AnyJob]:
    """`known` holds the causes that known differences may excuse."""
    able = [backend for backend in backends if backend.info.reason is None and item.recipe in backend.offers]
    terms = Terms(mode.require, frozenset((*mode.allow, *known)), item.paced)
    return (_for_gemms if isinstance(item.recipe, Product) else _for_quantizers)(item, able, mode, terms)


def _for_quantizers(item: Item, able: Sequence[Description], mode: Mode, terms: Terms) -> Iterator[AnyJob]:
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
    return (Job(item.recipe, item.source, tuple(steps), terms) for steps in jobs if steps)


def _for_gemms(item: Item[Product], able: Sequence[Description], mode: Mode, terms: Terms) -> Iterator[AnyJob]:
    """Each backend gets the case as it fits its needs. Pairs are compared on normal data, where valid ones differ."""
    source = item.source
    groups = list(combinations(able, 1)) if mode.alone else []
    if mode.pairs and not item.variation and (not isinstance(source, GemmCase) or source.family == "normal"):
        groups += combinations(able, 2)
    sources, steps = {}, defaultdict(list)
    for group in groups:
        needs = Needs.of_all([backend.needs[item.recipe] for backend in group])
        fitted = source.fitted(item.recipe, needs) if isinstance(source, GemmCase) else source
        specs = tuple(backend.info.spec for backend in group)
        sources[fitted.id] = fitted
        steps[fitted.id].append(Step(check_for(fitted, len(group), item.variation), specs))
    return (Job(item.recipe, sources[case], tuple(steps[case]), terms) for case in sources)


def without_repeats(jobs: Iterable[AnyJob]) -> list[AnyJob]:
    """Several GEMM cases may have been fitted to the same one."""
    seen = set()
    kept = []
    for job in jobs:
        steps = job.steps
        if isinstance(job.recipe, Product):
            steps = tuple(step for step in steps if (job.recipe, job.source.id, step) not in seen)
            seen.update((job.recipe, job.source.id, step) for step in steps)
        if steps:
            kept.append(replace(job, steps=steps))
    return kept
