"""`samebits explain`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ....backends.reference.dialects import knobs_for
from ....backends.reference.formulas import with_definitions
from ....backends.spec import Recipe
from ....reports import terminal
from ....reports.model import BackendInfo
from ....reports.words import count, listed
from ...diagnosis.explain import Explanation, Setting
from ...run.plan import Request
from ...subjects.naming import BackendSpec
from ...trials.inquiries import explain_dialect
from ..options import Process
from .destinations import check_destinations
from .shared import choose_backend, needing, write_json


def explain_backend(typed: str, process: Process, texts: Sequence[str], seed: int, json_path: Path | None) -> int:
    check_destinations({"--json": json_path})
    console = terminal.open_console()
    explanations = []
    with process.supervisor() as supervisor:
        suite = "quick" if BackendSpec.parse(typed).kind == "named" else "thorough"
        info, plan = choose_backend(supervisor, typed, Request(texts), suite)
        for recipe in plan.recipes:
            with needing(info):
                explanations.append(supervisor.call(explain_dialect, info, recipe, seed))
            _show(console, explanations[-1], info)
            console.print()
        write_json(json_path, "explanations", explanations, supervisor.environment())
    if all(explanation.skipped for explanation in explanations):
        return 2
    return int(any(explanation.unexplained_blocks for explanation in explanations))


def _show(console: Console, found: Explanation, info: BackendInfo) -> None:
    terminal.say(console, f"{found.backend} {info.version}".strip() + f"  {found.recipe}", "bold")
    if found.skipped:
        terminal.say(console, f"Skipped: {found.skipped}")
        return
    recipe = Recipe.parse(found.recipe)
    groups = {
        "Where it differs from the reference": [setting for setting in found.settings if not setting.default],
        "Where it does as the reference does": [each for each in found.settings if each.default and not each.routine],
    }
    for title, settings in groups.items():
        if settings:
            console.print()
            terminal.say(console, title, "bold")
        for setting in settings:
            terminal.tell(console, _in_words(setting, recipe), "red" if setting.defect else "", first="- ")
    console.print()
    for line in (*found.policies, *found.remarks):
        terminal.tell(console, line)
    fresh = f"{count(found.fresh_blocks, 'block')} of {count(found.fresh_cases, 'fresh case')}"
    if found.unexplained_blocks:
        missed = f"{found.unexplained_blocks:,} of the {fresh}"
        terminal.say(console, f"Its arithmetic is unexplained: the nearest settings, above, miss {missed}", "red")
        _show_next_step(console, found, info)
    else:
        condition = f", given its {found.given_its}" if found.given_its else ""
        terminal.say(console, f"Confirmed: '{found.reference}' gives the same bits on all {fresh}{condition}", "green")


def _show_next_step(console: Console, found: Explanation, info: BackendInfo) -> None:
    if found.fault:
        terminal.say(console, f"No dialect can fit it, since on ordinary data {found.fault}")
    if found.first_miss:
        command = ["compare", info.spec, found.reference, "--recipe", found.recipe, "--cases", found.first_miss]
        terminal.say(console, f"The first miss is in case {found.first_miss}, {found.first_missed_block}")
        terminal.say(console, f"To see it: samebits {shlex.join(command)}")
    command = ["check", info.spec, "--recipe", found.recipe]
    terminal.say(console, f"To learn whether it is valid: samebits {shlex.join(command)}")


def _in_words(setting: Setting, recipe: Recipe) -> str:
    option = f"[{setting.knob}={setting.value}]"
    if setting.defect:
        return f"DEFECT: {setting.defect} {option}"
    text = (
        f"{with_definitions(knobs_for(recipe)[setting.knob].statement('It', setting.value, recipe), recipe)} {option}"
    )
    if setting.alternatives:
        text += f". The probes cannot tell this from {listed(setting.alternatives, most=None)}"
    return text
