"""The HTML page's map of an audit: a row for each layer, and a column for each projection."""

import math
from collections.abc import Sequence

from .figures import escape_html
from .model import Result, Run, Verdict, worst
from .wording.audit import error_in_words, facts_of, gravity, grouped, largest_error

_ALONE = {Verdict.VALID: "well formed"}
"""A module has no error only where there is no original, and its values are then not known to be right."""


def error_maps(run: Run) -> str:
    """One for each list of layers, such as a vision tower's and the language model's."""
    shown = [each for each in run.results if facts_of(each).layer and (facts_of(each).scheme or each.causes)]
    if not shown:
        return ""
    errors = [error for each in shown if not each.causes and (error := facts_of(each).error) and math.isfinite(error)]
    span = (min(errors, default=0.0), max(errors, default=0.0))
    lists = grouped(shown, lambda facts: facts.layer.rpartition(".")[0])
    maps = "".join(_map(name, results, span) for name, results in lists.items())
    title = "Error by layer and projection" if run.audit and run.audit.original else "Verdicts by layer and projection"
    key = "Darker blue is a larger error, red a fault and yellow a warning. A cell of experts shows the worst of them."
    return f'<h2>{title}</h2>{maps}<p class="aside">{key}</p>'


def _map(name: str, results: Sequence[Result], span: tuple[float, float]) -> str:
    kinds = list(grouped(results, lambda facts: facts.kind))
    rows = ["".join(f"<th>{escape_html(header).replace('.', '.<wbr>')}</th>" for header in (name, *kinds))]
    for layer, own in grouped(results, lambda facts: facts.layer).items():
        cells = grouped(own, lambda facts: facts.kind)
        number = escape_html(layer.rpartition(".")[2])
        rows.append(f"<th>{number}</th>" + "".join(_cell(cells.get(kind, []), span) for kind in kinds))
    return f'<table class="map">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _cell(results: Sequence[Result], span: tuple[float, float]) -> str:
    if not results:
        return "<td></td>"
    verdict = worst(result.verdict for result in results)
    shown = max(results, key=gravity)
    error = largest_error(results)
    title = escape_html(f"{shown.case}: {shown.causes[0].id if shown.causes else facts_of(shown).detail or verdict}")
    if shown.causes or error is None:
        return f'<td class="{verdict}" title="{title}">{error_in_words(error) or _ALONE.get(verdict, verdict)}</td>'
    # Errors that differ by a few percent must not look far apart.
    low, high = span
    depth = min(max(error - low, 0.0) / (max(high - low, high / 2) or 1.0), 1.0)
    style = f"background: rgb(43 123 214 / {0.1 + 0.5 * depth:.2f})"
    return f'<td style="{style}" title="{title}">{error_in_words(error)}</td>'
