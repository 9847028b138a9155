"""A report's first line and its last: whether the run passed, and who is wrong."""

from collections import Counter
from collections.abc import Sequence

from ..findings import Finding, with_status
from ..model import Audit, Reach, Run, Verdict, is_a_setting
from ..words import count, fine_percent, listed
from .accounts import culprit, may_be_meant
from .harm import grade_of
from .parts import Banner


def opening(run: Run, found: Sequence[Finding]) -> Banner:
    outcome = run.outcome.upper()
    if failed := with_status(found, "failed"):
        text = f"{outcome}: {_failed_audit(run) if run.audit else _who_fails(run, failed)}."
    elif run.outcome == "failed":
        text = f"{outcome}: no fault was found, but the run cannot pass."
    elif run.outcome.startswith("nothing"):
        text = f"{outcome}: no case gave an output that shows anything, so this is no pass."
    elif run.exit_code:
        text = outcome
    elif run.is_an_empty_shard:
        text = f"{outcome}: there are more shards than work, and this one has none."
    elif allowed := list(dict.fromkeys(finding.cause.id for finding in with_status(found, "allowed"))):
        text = f"{outcome}, only because --allow accepts {listed(allowed, most=None)}."
    else:
        text = _passed_audit(run, found) if run.audit else f"{outcome}: {_what_passes(run, found)}."
    return Banner(text, _colour(run, found))


def closing(run: Run, found: Sequence[Finding]) -> Banner:
    return Banner(closing_line(run), _colour(run, found), is_last=True)


def in_all(run: Run, found: Sequence[Finding]) -> list[str]:
    """How far two backends are apart, where no single finding says that."""
    if len(run.backends) != 2 or len(found) < 2:
        return []
    differing: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for result in run.results:
        if len(result.backends) == 2 and result.reach is Reach.ORDINARY and result.operation == "quantize":
            differing.update({stage.field: stage.differing for stage in result.stages})
            totals.update({stage.field: stage.total for stage in result.stages})
    if totals and not differing.total():
        return ["On ordinary data their bits are the same."]
    fields = [field for field in ("codes", "values", "scales") if differing[field]]
    shares = [f"{fine_percent(differing[field] / totals[field])} of the {field}" for field in fields]
    return [f"In all, {listed(shares)} differ on ordinary data."] if shares else []


def complaints(run: Run) -> list[str]:
    """What keeps the run from passing, besides its findings."""
    return [*run.bad_input, *run.problems, *run.untested]


def _tested(run: Run) -> list[str]:
    """The backends of which the run shows anything."""
    names = {name for result in run.results if result.is_evidence for name in result.backends}
    return [info.name for info in run.backends if info.name in names]


def _colour(run: Run, found: Sequence[Finding]) -> Verdict:
    """An audit is green only if it has found nothing."""
    if run.exit_code:
        return Verdict.WRONG
    return Verdict.WARNING if run.audit and found else Verdict.IDENTICAL


def _who_fails(run: Run, failed: Sequence[Finding]) -> str:
    """Each backend is named once, under the worst that it does."""
    faults = [finding for finding in failed if finding.cause.backend]
    certain = [finding for finding in faults if not may_be_meant(finding.cause, run)]
    wrong = [finding for finding in certain if finding.cause.verdict is Verdict.WRONG]
    groups = {
        ("is wrong", "are wrong"): wrong,
        ("failed to give an output", "failed to give an output"): certain,
        ("does not match the recipe or options given", "do not match the recipe or options given"): faults,
    }
    named: list[str] = []
    clauses = []
    for (singular, plural), group in groups.items():
        culprits = dict.fromkeys(culprit(finding.cause, finding.example, run) for finding in group)
        if names := [name for name in culprits if name not in named]:
            clauses.append(f"{listed(names)} {singular if len(names) == 1 else plural}")
            named += names
    if clauses:
        grades = {grade_of(finding) for finding in faults}
        is_mild = wrong == faults and grades <= {"Slight", "None for accuracy"}
        return ", and ".join(clauses) + (", with little or no harm to accuracy" if is_mild else "")
    pairs = list(dict.fromkeys(finding.example.backends for finding in failed))
    asked = "bits" if run.require == "identical" else "values"
    if len(pairs) > 1:
        return (
            f"{len(pairs)} pairs of backends give different bits. None is wrong, but this run asks for the same {asked}"
        )
    if all(finding.cause.verdict is Verdict.EQUIVALENT for finding in failed):
        return f"{listed(pairs[0])} give the same values, but not the same bits"
    return f"{listed(pairs[0])} give different bits. Both are valid, but this run asks for the same {asked}"


def _what_passes(run: Run, found: Sequence[Finding]) -> str:
    names = _tested(run)
    if known := with_status(found, "known"):
        faulty = {finding.who for finding in known if finding.cause.backend}
        line = f"nothing new was found in {count(len(names), 'backend')}"
        if not faulty:
            return f"{line}. Their bits differ only in known and valid ways"
        return (
            f"{line}. {len(faulty)} of them {'has' if len(faulty) == 1 else 'have'} defects that are on record already"
        )
    who = listed(names) if len(names) <= 2 else f"all {len(names)} backends"
    recipes = list(dict.fromkeys(result.recipe for result in run.results if result.is_evidence))
    scope = f"for {recipes[0] if len(recipes) == 1 else count(len(recipes), 'recipe')}"
    pairs = [result for result in run.results if len(result.backends) == 2 and result.is_evidence]
    if not names:
        return "the finding is gone"
    if run.is_of_gemms and pairs:
        alike = "give different bits on normal data" if found else "give the same bits on normal data"
        return f"{who} are valid {scope}, and {alike}"
    if not pairs:
        return f"{who} {'is' if len(names) == 1 else 'are'} valid {scope}"
    if found:
        return f"{who} give different bits {scope}, and are valid. --require {run.require} accepts that"
    if any(result.verdict is Verdict.VALID for result in pairs):
        return f"{who} are valid {scope}. Codes that are rounded at random are not compared"
    return f"{who} give the same bits {scope}"


def _failed_audit(run: Run) -> str:
    failed = [result for result in run.results if run.status(result) == "failed"]
    predicates = {
        Verdict.WRONG: ("is wrong", "are wrong"),
        Verdict.ERROR: ("could not be judged", "could not be judged"),
        Verdict.WARNING: ("has a warning, which fails under --strict", "have warnings, which fail under --strict"),
    }
    clauses = []
    for verdict, (singular, plural) in predicates.items():
        names = [result.case for result in failed if run.deciding_cause(result).verdict is verdict]
        if names:
            clauses.append(f"{_counted(names)} {singular if len(names) == 1 else plural}")
    return f"in this checkpoint, {', and '.join(clauses)}"


def _counted(names: Sequence[str]) -> str:
    kinds = Counter("setting" if is_a_setting(name) else "module" for name in names)
    return listed([count(number, kind) for kind, number in kinds.items()])


def _passed_audit(run: Run, found: Sequence[Finding]) -> str:
    assert run.audit
    is_whole = sum(bool(result.module and result.module.is_stored) for result in run.results) >= run.audit.modules
    what = "the checkpoint is a sound quantization of" if is_whole else "the modules that were read match"
    alone = "the files are well formed, and samples of the weights show no sign of damage"
    line = f"PASSED: {what} the original" if run.audit.original else f"PASSED: {alone}"
    suspect = [result.case for result in run.results if result.causes]
    line += f", with a warning on {_counted(suspect)}." if suspect else "."
    return line if run.audit.original else f"{line} A comparison with the original finds more."


def closing_line(run: Run) -> str:
    """Only a mismatch that fails the run is called by its verdict, so no pass reads as `wrong`."""
    statuses: Counter[str] = Counter()
    verdicts: Counter[Verdict] = Counter()
    for result in run.results:
        status = run.status(result)
        statuses[status] += 1
        if status not in ("known", "allowed"):
            verdicts[run.deciding_cause(result).verdict if result.causes else result.verdict] += 1
    is_alone = run.audit is not None and not run.audit.original
    words = {Verdict.VALID: "with no sign of a fault"} if is_alone else {}
    parts = [f"{verdicts[each]:,} {words.get(each, each)}" for each in reversed(Verdict) if verdicts[each]]
    if statuses["known"]:
        parts.append(f"{statuses['known']:,} with known differences only")
    if statuses["allowed"]:
        parts.append(f"{statuses['allowed']:,} with allowed causes only")
    clauses = [", ".join(parts)] if parts else []
    if complaints(run) and not statuses["failed"]:
        clauses.insert(0, complaints(run)[0].partition(": ")[0])
    from_models = [result for result in run.results if result.model_shape]
    if from_models and not run.exit_code and all(result.verdict is Verdict.SKIPPED for result in from_models):
        clauses.append("none at a model's shape")
    if absent := sum(info.reason is not None for info in run.backends):
        clauses.append(f"{count(absent, 'backend')} could not run")
    line = ": ".join([run.outcome.upper(), "; ".join(clauses)]) if clauses else run.outcome.upper()
    return f"{line}. {_how_to_compare(run.audit)}" if run.audit and is_alone else line


def _how_to_compare(audit: Audit) -> str:
    fact = "The weights were not compared with anything"
    if audit.unknown_conversion:
        reason = f"since it is not known how this model is converted to GGUF's {audit.unknown_conversion}"
        return f"{fact}, {reason}; to do so, give its unquantized GGUF file as --original"
    if audit.base_model:
        return f"{fact}; if the card's base model is what was quantized, add --original {audit.base_model}"
    return f"{fact}; to do so, add --original FOLDER"
