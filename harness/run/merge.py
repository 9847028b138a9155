"""Joins the results of shards, or of separate runs, into one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...backends.errors import UsageError
from ...reports.model import Run
from .plan import parse_shard


def merge(runs: Sequence[Run]) -> Run:
    """A shard that is missing, given twice or cut short is a problem, which fails the merged run."""
    first = runs[0]
    if any((run.require, run.excuses_known) != (first.require, first.excuses_known) for run in runs):
        raise UsageError("these results come from commands that pass on different terms, so they cannot be merged")
    if any(run.environment.get("emulate") != first.environment.get("emulate") for run in runs):
        raise UsageError("some of these results are emulated and some are not; merge each kind on its own")
    problems = [problem for run in runs for problem in run.problems]
    shards: dict[tuple[str, int], list[int]] = defaultdict(list)
    for run in runs:
        index, count = parse_shard(run.shard)
        shards[run.plan, count].append(index + 1)
        if run.interrupted:
            problems.append(f"Shard {index + 1}/{count} was interrupted")
    for (_, count), present in shards.items():
        other = " (the files hold runs with different seeds or options)" if len(shards) > 1 else ""
        problems += [f"Shard {n}/{count} is missing{other}" for n in range(1, count + 1) if n not in present]
        problems += [f"Shard {n}/{count} is given twice" for n in set(present) if present.count(n) > 1 and count > 1]
    # A backend that ran in any shard keeps that description.
    infos = sorted((info for run in runs for info in run.backends), key=lambda info: info.reason is None)
    described = {info.name: info for info in infos}
    return replace(
        first,
        backends=tuple(described[name] for name in dict.fromkeys(info.name for run in runs for info in run.backends)),
        results=tuple(result for run in runs for result in run.results),
        problems=tuple(dict.fromkeys(problems)),
        notes=tuple(dict.fromkeys(note for run in runs for note in run.notes)),
        shard=None,
        interrupted=False,
    )
