"""A finding of a comparison or a check, in words: who does what, whether it matters, and what to change."""

from ..causes import MAY_BE_MEANT, entry_for
from ..findings import Finding, findings
from ..model import Cause, Result, Run, Verdict
from ..words import listed
from .fixes import fix_for, has_a_defect
from .gemms import where_it_shows
from .harm import grade_of, harm_in_brief, harm_of
from .parts import Account


def findings_to_tell(run: Run) -> list[Finding]:
    """A defect that is told as a fault is not told again for the blocks in which it happens to break no rule."""
    found = findings(run)
    faults = {
        (each.who, each.status, value) for each in found if each.cause.backend for value in each.cause.shows.values()
    }

    def is_an_echo(finding: Finding) -> bool:
        sides = () if finding.cause.backend else finding.cause.shows.items()
        return any((name, finding.status, value) in faults and has_a_defect(finding, name) for name, value in sides)

    return [finding for finding in found if not is_an_echo(finding)]


def culprit(cause: Cause, result: Result, run: Run) -> str:
    """The backend at fault, or its decoder."""
    name = str(cause.backend)
    if result.operation != "dequantize":
        return name
    function = run.info(name).decoder
    return f"{name.rpartition(':')[0]}:{function}" if function else f"the decoder of {name}"


def headline(cause: Cause, result: Result, run: Run) -> str:
    pair = listed(result.backends)
    if cause.backend:
        predicate = "failed" if cause.verdict is Verdict.ERROR else "is wrong"
        if may_be_meant(cause, run):
            predicate = "does not do what was declared"
        lead = f"{culprit(cause, result, run)} {predicate}"
    elif cause.verdict is Verdict.EQUIVALENT:
        lead = "Same values in different bits" if cause.shows else f"{pair} give the same values in different bits"
    elif cause.verdict is Verdict.DIALECT:  # A knob's text names both sides itself.
        lead = "Both are valid" if cause.shows else f"{pair} are both valid"
    else:
        lead = {Verdict.WRONG: "Wrong", Verdict.ERROR: "Not judged", Verdict.WARNING: "Warning"}[cause.verdict]
    return f"{lead}: {cause.text} [{cause.id}]"


def deciding_headline(result: Result, run: Run) -> str:
    return headline(run.deciding_cause(result), result, run)


def may_be_meant(cause: Cause, run: Run) -> bool:
    return cause.id in MAY_BE_MEANT and cause.backend is not None and run.info(cause.backend).is_users_own


def recipes_of(finding: Finding) -> str:
    recipes = finding.recipes
    return recipes[0] if len(recipes) == 1 else f"{len(recipes)} recipes of {listed(finding.families, 4)}"


def account_of(finding: Finding, run: Run, with_recipes: bool, verbose: bool) -> Account:
    cause = finding.cause
    entry = entry_for(cause.id)
    is_meant = may_be_meant(cause, run)
    facts = [("In", recipes_of(finding))] if with_recipes else []
    if finding.example.is_of_a_gemm and (where := where_it_shows(finding, run)):
        facts.append(("Shows", where))
    if entry.background:
        facts.append(("Why", entry.background))
    facts.append(("Harm", entry.harm if is_meant and not finding.example.is_of_a_gemm else harm_of(finding)))
    facts.append(("Fix" if cause.backend else "To match", fix_for(finding, run)))
    where = f", in {recipes_of(finding)}" if with_recipes else ""
    known = cause.known if cause.backend or verbose else None  # That of a valid difference says the same again.
    return Account(
        cause.verdict,
        headline(cause, finding.example, run),
        facts,
        detail=finding.example.reason.splitlines() if cause.verdict is Verdict.ERROR else (),
        known=f"{known} Being on record does not excuse it in this command." if known and finding.failed else known,
        gist="" if is_meant else f"{grade_of(finding)} ({harm_in_brief(finding)}{where})",
    )
