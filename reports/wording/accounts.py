"""A finding of a comparison or a check, in words: who does what, whether it matters, and what to change."""

from ..causes import MAY_BE_MEANT, entry_for
from ..findings import Finding
from ..model import Cause, Result, Run, Verdict
from ..words import listed
from .fixes import fix_for
from .harm import harm_in_brief, harm_of
from .parts import Account


def headline(cause: Cause, result: Result, run: Run) -> str:
    who = cause.backend
    pair = listed(result.backends)
    if may_be_meant(cause, run):
        lead = f"{who} does not do what was declared"
    elif cause.verdict is Verdict.WRONG and result.operation == "dequantize":
        lead = f"{who} decodes wrongly"
    elif cause.verdict is Verdict.WRONG:
        lead = f"{who} is wrong" if cause.backend else "Wrong"
    elif cause.verdict is Verdict.ERROR:
        lead = (
            f"{who} failed{' to decode' if result.operation == 'dequantize' else ''}" if cause.backend else "Not judged"
        )
    elif cause.verdict is Verdict.WARNING:
        lead = "Warning"
    elif cause.verdict is Verdict.EQUIVALENT:
        lead = "Same values, other bits" if cause.shows else f"{pair} give the same values in other bits"
    else:  # A knob's text names both sides itself.
        lead = "Both are valid" if cause.shows else f"{pair} are both valid"
    return f"{lead}: {cause.text} [{cause.id}]"


def may_be_meant(cause: Cause, run: Run) -> bool:
    return cause.id in MAY_BE_MEANT and cause.backend is not None and run.info(cause.backend).is_users_own


def recipes_of(finding: Finding) -> str:
    recipes = finding.recipes
    return recipes[0] if len(recipes) == 1 else f"{len(recipes)} recipes of {listed(finding.families, 4)}"


def account_of(finding: Finding, run: Run, with_recipes: bool) -> Account:
    cause = finding.cause
    harm = entry_for(cause.id).harm if may_be_meant(cause, run) else harm_of(finding)
    facts = [("Harm", harm), ("Fix" if cause.backend else "To match", fix_for(finding, run))]
    gist = "" if may_be_meant(cause, run) else harm_in_brief(finding)
    if with_recipes:
        facts.insert(0, ("In", recipes_of(finding)))
        gist = gist and f"{gist}, in {recipes_of(finding)}"
    detail = finding.example.reason.splitlines() if cause.verdict is Verdict.ERROR else ()
    return Account(
        cause.verdict,
        headline(cause, finding.example, run),
        facts,
        detail=detail,
        known=cause.known,
        gist=gist,
    )
