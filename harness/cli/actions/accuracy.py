"""`samebits accuracy`."""

from dataclasses import replace
from pathlib import Path

from ....backends.errors import comma_list
from ....reports import terminal
from ...run.plan import Request
from ...trials.accuracy import Accuracy, measure_accuracy
from ..options import Process
from .destinations import check_destinations
from .shared import choose_backend, needing, write_json

_USUAL_FAMILIES = ("normal", "uniform", "heavy-tails")


def show_accuracy(typed: str, request: Request, process: Process, json_path: Path | None) -> int:
    check_destinations({"--json": json_path})
    if not (request.suites or request.inputs):
        words = comma_list(request.cases) or _USUAL_FAMILIES
        cases = [word if "/" in word else f"{word}/1024x1024/fp32/{request.seed}" for word in words]
        request = replace(request, cases=cases)
    rows: list[Accuracy] = []
    with process.supervisor() as supervisor, terminal.progress_bar() as advance:
        info, plan = choose_backend(supervisor, typed, request, "quick")
        for done, recipe in enumerate(plan.recipes):
            advance(done, len(plan.recipes), str(recipe))
            sources = [item.source for item in plan.items if item.recipe == recipe]
            with needing(info):
                rows += supervisor.call(measure_accuracy, info, recipe, sources)
        write_json(json_path, "accuracy", rows, supervisor.environment())

    console = terminal.open_console()
    measured = [_cells(row) for row in rows if not row.skipped]
    first = f"recipe, by {info.name} ({info.hardware})"
    console.print(terminal.table((first, "data", "mean abs", "mean rel", "MSE", "SQNR dB"), measured, range(2, 6)))
    skips = [f"Skipped {row.data}: {row.skipped}" for row in rows if row.skipped]
    for line in dict.fromkeys([*plan.notes, *skips]):
        terminal.say(console, line, "dim")
    return 0 if measured else 2


def _cells(row: Accuracy) -> list[str]:
    errors = (f"{error:.4g}" for error in (row.mean_absolute, row.mean_relative, row.mse))
    return [row.recipe, row.data, *errors, f"{row.sqnr_db:.2f}"]
