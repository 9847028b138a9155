"""`samebits bench`."""

from collections.abc import Sequence
from pathlib import Path

from ....backends.machine.environment import describe_environment
from ....backends.registry import library_variables
from ....reports import terminal
from ...bench import harness, kernels
from ...bench.audit import measure_audit
from ...bench.gemm import measure_gemms
from ...run.plan import named_recipes
from .destinations import check_destinations
from .shared import write_json


def bench_kernels(texts: Sequence[str], size: int | None, height: int | None, json_path: Path | None) -> int:
    check_destinations({"--json": json_path})
    recipes = named_recipes(texts or kernels.RECIPES)
    environment = describe_environment(library_variables())
    size = size or kernels.usual_size()
    with terminal.progress_bar() as advance:
        rows = list(kernels.measure(recipes, (height or size, size), advance))
    write_json(json_path, "timings", rows, environment)

    console = terminal.open_console()
    machine = f"{environment['hardware']}, torch {environment['torch']}"
    terminal.say(console, f"{machine}, {height or size}x{size} bf16", "bold")
    headers = ("recipe", "backend", "against the reference", "us", "of the copy's bandwidth", "time / first row's")
    console.print(terminal.table(headers, map(_cells, rows), right=(3, 4, 5)))
    return int(any(row.backend.startswith("inhouse") and row.bits != "identical" for row in rows))


def _cells(row: kernels.Timing) -> list[str]:
    cells = [row.recipe, row.backend, row.bits]
    if row.microseconds:
        cells += [f"{row.microseconds:,.1f}", f"{row.of_copy:.0%}", f"{row.ratio:.2f}"]
    return cells


def bench_harness(size: int | None, only_gemms: bool, only_audits: bool, json_path: Path | None) -> int:
    check_destinations({"--json": json_path})
    console = terminal.open_console()
    environment = describe_environment(library_variables())
    terminal.say(console, f"{environment['hardware']}, torch {environment['torch']}", "bold")
    rows = []
    size = size or kernels.usual_size()
    for row in measure_audit(size) if only_audits else measure_gemms() if only_gemms else harness.measure(size):
        rows.append(row)
        terminal.say(console, f"{row.work}: {row.result}")
    write_json(json_path, "measurements", rows, environment)
    return 0
