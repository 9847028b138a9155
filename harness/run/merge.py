"""Joins the results of shards, or of separate runs, into one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ...backends.errors import UsageError
from ...reports import json_report
from ...reports.coverage import with_coverage
from ...reports.model import Run
from ...reports.words import natural_order
from .plan import parse_shard

_MACHINE = ("samebits", "torch", "hardware")


def merge_files(paths: Sequence[Path], command: str) -> Run:
    """A file that cannot be read is reported with the results of the others."""
    parts = {}
    bad_input = []
    for path in paths:
        try:
            parts[len(parts), str(path)] = json_report.read(path)
        except UsageError as error:
            bad_input.append(str(error))
    if not parts:
        return Run(command, {}, (), (), bad_input=tuple(bad_input))
    runs = list(parts.values())
    _refuse_other_terms(runs)
    busy = {name: run for (_, name), run in parts.items() if not run.is_an_empty_shard}
    idle = [name for name, run in busy.items() if not any(r.is_evidence or r.causes for r in run.results)]
    problems = [
        *(problem for run in runs for problem in run.problems),
        *_missing_shards(runs),
        *_disagreements(runs),
        *(f"The part {name} compared nothing" for name in idle),
    ]
    # A backend that ran in any part keeps that description.
    infos = sorted((info for run in runs for info in run.backends), key=lambda info: info.reason is None)
    described = {info.name: info for info in infos}
    merged = replace(
        runs[0],
        command=command,
        backends=tuple(described[name] for name in _union(tuple(i.name for i in run.backends) for run in runs)),
        results=tuple(result for run in runs for result in run.results),
        problems=_union([problems]),
        notes=_union(run.notes for run in runs),
        shard=None,
        interrupted=False,
        is_an_empty_shard=False,
        required=_union(run.required for run in runs),
        wanted={typed: recipes for run in runs for typed, recipes in run.wanted.items()},
        bad_input=_union([bad_input, *(run.bad_input for run in runs)]),
    )
    if merged.audit:
        merged = replace(merged, results=tuple(sorted(merged.results, key=lambda result: natural_order(result.case))))
    merged = with_coverage(merged)
    return replace(merged, untested=_union([merged.untested, *(run.untested for run in runs)]))


def _union(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(lists)))


def _refuse_other_terms(runs: Sequence[Run]) -> None:
    terms = {(run.require, run.excuses_known, frozenset(run.allow), run.audit and run.audit.strict) for run in runs}
    if len(terms) > 1:
        raise UsageError("these results come from commands that pass on different terms, so they cannot be merged")
    # A whole audit needs no digest of the contents, since it has judged them all.
    contents = {run.audit.contents for run in runs if run.audit and (run.shard or run.audit.contents)}
    if len({run.audit and run.audit.digest for run in runs}) > 1 or len(contents) > 1:
        raise UsageError("these audits are of different checkpoints or originals, so they cannot be merged")
    if len({run.is_of_gemms for run in runs if run.results}) > 1:
        raise UsageError("some of these results are of GEMMs and some of quantizers; merge each kind on its own")
    if len({run.environment.get("emulate") for run in runs}) > 1:
        raise UsageError("some of these results are emulated and some are not; merge each kind on its own")


def _by_plan(runs: Sequence[Run]) -> dict[tuple[str, int], list[Run]]:
    shards: dict[tuple[str, int], list[Run]] = defaultdict(list)
    for run in runs:
        shards[run.plan, parse_shard(run.shard)[1]].append(run)
    return shards


def _missing_shards(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        if run.interrupted:
            yield f"Shard {run.shard or '1/1'} was interrupted"
    plans = _by_plan(runs)
    other = " (the files hold runs with different seeds or options)" if len(plans) > 1 else ""
    for (_, count), shards in plans.items():
        present = Counter(parse_shard(run.shard)[0] + 1 for run in shards)
        for number in range(1, count + 1):
            if not present[number]:
                yield f"Shard {number}/{count} is missing{other}"
            elif present[number] > 1 and count > 1:
                yield f"Shard {number}/{count} is given twice"


def _disagreements(runs: Sequence[Run]) -> Iterator[str]:
    """One report speaks of one machine, and of one version of each backend."""
    for key in _MACHINE:
        if len(values := _union([run.environment.get(key, "?")] for run in runs)) > 1:
            yield f"The parts differ in {key}: {' and '.join(values)}"
    versions: dict[str, dict[str, None]] = defaultdict(dict)
    for info in (info for run in runs for info in run.backends if info.reason is None):
        versions[info.name][f"{info.version} on {info.hardware}".strip()] = None
    for name, seen in versions.items():
        if len(seen) > 1:
            yield f"The parts differ in {name}: {' and '.join(seen)}"
    for (_, count), shards in _by_plan(runs).items():
        present = [{info.spec for info in run.backends if info.reason is None} for run in shards]
        if count > 1 and (partial := set.union(*present) - set.intersection(*present)):
            yield f"The shards differ in their backends: only some have {', '.join(sorted(partial))}"
