"""`samebits explain`."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ....reports import terminal
from ....reports.digest import count
from ...diagnosis.explain import Explanation, Setting
from ...run.plan import Request
from ...subjects.naming import BackendSpec
from ...trials.inquiries import explain_dialect
from ..options import Process
from .shared import choose_backend, needing, write_json


def explain_backend(typed: str, process: Process, texts: Sequence[str], seed: int, json_path: Path | None) -> int:
    console = terminal.open_console()
    explanations = []
    with process.supervisor() as supervisor:
        suite = "quick" if BackendSpec.parse(typed).kind == "named" else "thorough"
        chosen = choose_backend(supervisor, typed, Request(texts), suite)
        for recipe in chosen.recipes:
            with needing(chosen.info):
                explanations.append(supervisor.call(explain_dialect, chosen.info, recipe, seed))
            _show(console, explanations[-1], chosen.info.version)
        write_json(json_path, "explanations", explanations, supervisor.environment())
    if all(explanation.skipped for explanation in explanations):
        return 2
    return int(any(explanation.unexplained_blocks for explanation in explanations))


def _show(console: Console, found: Explanation, version: str) -> None:
    terminal.say(console, f"{found.backend} {version}".strip() + f"  {found.recipe}", "bold")
    if found.skipped:
        terminal.say(console, f"Skipped: {found.skipped}\n")
        return
    rows = [_row(setting) for setting in found.settings if not setting.default or not setting.routine]
    console.print(terminal.table(("", "knob (* differs from the reference)", "value", ""), rows))
    for line in (*found.policies, *found.remarks):
        terminal.say(console, line)
    fresh = f"{count(found.fresh_blocks, 'block')} of {count(found.fresh_cases, 'fresh case')}"
    if found.unexplained_blocks:
        missed = f"{found.unexplained_blocks:,} of the {fresh}"
        terminal.say(console, f"unexplained: this nearest dialect misses {missed}\n", "red")
    else:
        terminal.say(console, f"Confirmed: '{found.reference}' gives the same bits on all {fresh}\n", "green")


def _row(setting: Setting) -> tuple[str, ...]:
    if setting.defect:
        remark = f"DEFECT: {setting.defect}"
    elif setting.alternatives:
        remark = f"not settled: or {', '.join(setting.alternatives)}"
    else:
        remark = ""
    return "" if setting.default else "*", setting.about, setting.value, remark
