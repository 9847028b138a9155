"""What green means: everything that was asked for was really judged.

Commands, merged shards, the pytest suite and the assertions all decide this here, from their results alone.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from .model import Loss, Reach, Result, Run, Skip, Verdict, is_case_id
from .words import added_error, count, some

_MOST_NAMED = 3
_MOST_LOST = 0.1
"""Of the blocks of a user's own tensor."""
_ACCEPTS_A_LOSS = "amax-floor"


def with_coverage(run: Run) -> Run:
    """A shard cannot tell what the others did, so it is asked only to have judged something."""
    judged_nothing = not any(result.is_evidence for result in run.results)
    if run.shard or run.interrupted:
        return replace(run, judged_nothing=judged_nothing)
    if run.audit:
        judged_nothing = not any(result.module and result.module.scheme for result in run.results)
    # What has failed needs no second complaint.
    failed = {(name, r.recipe) for r in run.results if run.status(r) == "failed" for name in r.backends}
    absent = {info.name for info in run.backends if info.reason}
    lost = _lost_to_floors(run)
    failed |= {(loss.backend, result.recipe) for loss, result in lost}
    gaps = untested(run.results, [name for name in run.required if name not in absent], failed)
    gaps += _recipes_left_out(run, {recipe for _, recipe in failed})
    gaps = [*_complaints_of(lost), *gaps, *_left_to_a_gpu(run, failed)]
    return replace(run, judged_nothing=judged_nothing and not lost, untested=tuple(dict.fromkeys(gaps)))


def untested(results: Sequence[Result], required: Sequence[str], failed: Collection[tuple[str, str]] = ()) -> list[str]:
    """A sentence for each way in which a required backend was not put to the test.

    For each recipe in which it was offered ordinary data, some of that must have been judged. Where it was offered
    none, as under `--cases ties`, anything will do. `failed` holds backends with a recipe that needs no such proof.
    """
    offered: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        for name in result.backends:
            offered[name].append(result)
    gaps = []
    for name in required:
        applicable = [result for result in offered[name] if result.skip not in (Skip.INAPPLICABLE, Skip.NOT_RUN)]
        if not applicable:
            why = offered[name][0].reason if offered[name] else "no case was put to it"
            gaps.append(f"Required backend {name} was not tested: {why}")
            continue
        for operation in ("quantize", "dequantize"):
            plain = [result for result in applicable if result.operation == operation and not result.variation]
            gaps += _gaps(name, plain, failed)
        gaps += _gaps_in_gemms(name, [result for result in applicable if result.is_of_a_gemm], failed)
    return gaps


def _gaps(name: str, results: Sequence[Result], failed: Collection[tuple[str, str]]) -> Iterator[str]:
    ordinary: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.reach is Reach.ORDINARY:
            ordinary[result.recipe].append(result)
    if not results:
        return
    subject = name if results[0].operation == "quantize" else f"The decoder of {name}"
    if not ordinary and not any(result.is_evidence or (name, result.recipe) in failed for result in results):
        yield f"{subject} was not tested: {_why(results)}"
    by_reason: dict[str, list[str]] = defaultdict(list)
    for recipe, tried in ordinary.items():
        if (name, recipe) not in failed and not any(result.is_evidence for result in tried):
            by_reason[_why(tried)].append(recipe)
    for why, recipes in by_reason.items():
        yield f"{subject} was not tested on ordinary data for {some(recipes, _MOST_NAMED)}: {why}"


def _gaps_in_gemms(name: str, results: Sequence[Result], failed: Collection[tuple[str, str]]) -> Iterator[str]:
    """Each family asks something that no other does, so a GEMM must be judged in every one that it was offered."""
    by_family: dict[tuple[str, str | None], list[Result]] = defaultdict(list)
    for result in results:
        if len(result.backends) == 1 and not result.variation and (name, result.recipe) not in failed:
            by_family[result.recipe, result.family].append(result)
    left_out: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (recipe, family), tried in by_family.items():
        if all(result.verdict in (Verdict.SKIPPED, Verdict.ERROR) for result in tried):
            left_out[recipe, _why(tried)].append(family or tried[0].case)
    for (recipe, why), families in left_out.items():
        yield f"{name} was not tested on {some(families, _MOST_NAMED)} for {recipe}: {why}"


def _lost_to_floors(run: Run) -> list[tuple[Loss, Result]]:
    """Such a floor is valid, but the user has asked about these very values."""
    return [
        (loss, result)
        for result in run.results
        for loss in result.losses
        if loss.blocks > _MOST_LOST * result.blocks and not is_case_id(result.case) and _ACCEPTS_A_LOSS not in run.allow
    ]


def _complaints_of(losses: Sequence[tuple[Loss, Result]]) -> list[str]:
    if not losses:
        return []
    loss, result = max(losses, key=lambda each: each[0].blocks / each[1].blocks)
    others = f", and much of {count(len(losses) - 1, 'other tensor')}" if len(losses) > 1 else ""
    return [
        f"{loss.backend} loses {loss.blocks:,} of the {count(result.blocks, 'block')} of {result.case} to a floor"
        f"{others}: their amax is at most {loss.amax:.2g}, and they have {added_error(loss.harm)}. "
        f"Lower the floor, or accept it with --allow {_ACCEPTS_A_LOSS}"
    ]


def _left_to_a_gpu(run: Run, failed: Collection[tuple[str, str]]) -> Iterator[str]:
    """A kernel that runs on some data only has a path of code that nothing has tested."""
    tested = {(name, result.recipe) for result in run.results if result.is_evidence for name in result.backends}
    first: dict[str, str] = {}
    for result in run.results:
        if result.skip is Skip.NEEDS_GPU:
            for name in set(result.backends).intersection(run.required):
                if (name, result.recipe) in tested and (name, result.recipe) not in failed:
                    first.setdefault(name, f"{name} was not tested on {result.case}: {result.reason}")
    yield from first.values()


def _recipes_left_out(run: Run, failed: set[str]) -> Iterator[str]:
    tried = {result.recipe for result in run.results if result.verdict is not Verdict.SKIPPED} | failed
    for typed, recipes in run.wanted.items():
        if tried and tried.isdisjoint(recipes):
            reasons = (result.reason for result in run.results if result.recipe in recipes)
            why = next(reasons, "the backends and suites of this run have no case for it")
            yield f"The recipe {typed} was not tested: {why}"


def _why(results: Sequence[Result]) -> str:
    """Why none of these results is evidence."""
    result = max(results, key=lambda result: result.verdict is not Verdict.SKIPPED)
    if result.verdict is Verdict.SKIPPED:
        return result.reason
    if result.verdict is Verdict.ERROR:
        return f"on {result.case}, {result.causes[0].text}"
    if result.drawn is not None and not result.losses:
        return f"only {result.drawn:,} values of {result.case} could round either way, too few to test the noise"
    if result.losses:
        return f"every block of {result.case} is lost to a floor"
    if result.allowed:
        return f"{result.case} passed only through the judge's allowance {some(list(result.allowed), _MOST_NAMED)}"
    return f"{result.case} holds nothing but zeros" if result.blocks else f"{result.case} is empty"
