"""`samebits backends`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....backends.gemm.registry import GEMMS, load_gemm
from ....backends.registry import backend_names
from ....backends.spec import Recipe
from ....reports import json_report, terminal
from ...run.plan import named_recipes
from ...run.supervisor import Supervisor
from ...trials.inquiries import blocked_recipes
from ...trials.jobs import Description
from ..options import Process
from .destinations import check_destinations
from .shared import write_json


def list_backends(process: Process, typed: Sequence[str], json_path: Path | None) -> int:
    check_destinations({"--json": json_path})
    recipes = named_recipes(typed or ["all"])
    with process.supervisor() as supervisor:
        described = (supervisor.describe(name, recipes) for name in backend_names())
        rows = [_row(supervisor, backend, recipes) for backend in described if backend.offers or not typed]
        environment = supervisor.environment()
    write_json(json_path, "backends", rows, environment)

    console = terminal.open_console()
    terminal.say(console, f"{environment['hardware']}, torch {environment['torch']}", "bold")
    cells = (
        (row["name"], row["version"], "no" if row["reason"] else row["hardware"], " ".join(row["families"]))
        for row in rows
    )
    console.print(terminal.table(("backend", "version", "runs", "recipes"), cells))
    console.print()
    for row in rows:
        if row["reason"]:
            install = f". To install it: {row['install']}" if row["install"] else ""
            terminal.say(console, f"{row['name']}: {row['reason']}{install}")
        for family, reason in row["gated"].items():
            terminal.say(console, f"{row['name']}, {family}: {reason}")
    if not typed:
        console.print()
        terminal.say(
            console, f"For samebits gemm: {', '.join(name for name in GEMMS if not load_gemm(name).ruled_out())}"
        )
    return 0


def _row(supervisor: Supervisor, backend: Description, recipes: Sequence[Recipe]) -> dict[str, Any]:
    offered = [recipe for recipe in recipes if recipe in backend.offers]
    blocked = {} if backend.info.reason else supervisor.call(blocked_recipes, backend.info, offered)
    families = list(dict.fromkeys(recipe.family for recipe in offered if recipe not in blocked))
    limits = {recipe.family: reason for recipe, reason in blocked.items() if recipe.family not in families}
    return json_report.plain(backend.info) | {"families": families, "gated": limits}
