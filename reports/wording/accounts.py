"""A finding of a comparison or a check, in words: who does what, whether it matters, and what to change."""

from ..causes import MAY_BE_MEANT
from ..findings import Finding
from ..model import Cause, Result, Run, Verdict
from ..words import listed, some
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


def account_of(finding: Finding, run: Run, with_recipes: bool) -> Account:
    cause = finding.cause
    facts = [("Harm", harm_of(finding)), ("Fix" if cause.backend else "To match", fix_for(finding, run))]
    if with_recipes:
        recipes = finding.recipes
        several = f"{len(recipes)} recipes ({some(finding.families, 4)})"
        facts.insert(0, ("In", recipes[0] if len(recipes) == 1 else several))
    detail = finding.example.reason.splitlines() if cause.verdict is Verdict.ERROR else ()
    return Account(
        cause.verdict,
        headline(cause, finding.example, run),
        facts,
        detail=detail,
        known=cause.known,
        gist=harm_in_brief(finding),
    )
