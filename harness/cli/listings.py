"""What the describing and measuring commands do once their options are read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends.errors import UsageError
from ...backends.protocol import Quantized, Task
from ...backends.registry import backend_names
from ...backends.spec.recipes import Recipe, all_recipes
from ...cases.case import Source
from ...reports import json_report, terminal
from ...reports.digest import count
from ...reports.model import BackendInfo
from ..diagnosis.explain import Explanation
from ..run.plan import Item, Request, make_plan, named_recipes
from ..run.runner import insist
from ..run.supervisor import Engine
from ..stored import recording, storage
from ..subjects.loading import canonical, kind_of
from ..subjects.worker import WorkerLost
from ..trials.session import Job
from .options import Process


def write_json(path: Path | None, key: str, rows: Sequence[Any], environment: Mapping[str, str]) -> None:
    if path:
        document = {"format": json_report.FORMAT, "environment": environment, key: json_report.plain(rows)}
        storage.write_file(path, json.dumps(document, indent=1) + "\n")


def ask(engine: Engine, info: BackendInfo, method: str, *arguments: Any) -> Any:
    """A call that cannot go on without its backend."""
    try:
        return engine.call(method, *arguments)
    except WorkerLost as lost:
        raise UsageError(f"{info.name} failed: {lost.text}; samebits check shows on which case") from None


def _prepare(engine: Engine, typed: str, request: Request, suite: str) -> tuple[BackendInfo, list[Item], list[str]]:
    spec = canonical(typed)
    plan = make_plan(request, [spec], engine.gpu, suite, variations=False)
    description = engine.describe(spec, plan.recipes)
    insist([description], plan)
    return description.info, [item for item in plan.items if item.recipe in description.offers], plan.notes


def backends(process: Process, typed: Sequence[str], json_path: Path | None) -> int:
    recipes, rows = named_recipes(typed) or all_recipes(), []
    with process.engine() as engine:
        for name in backend_names():
            found = engine.describe(name, recipes)
            offered = [recipe for recipe in recipes if recipe in found.offers]
            gated = {} if found.info.reason else engine.call("gated", found.info, offered)
            families = dict.fromkeys(recipe.family for recipe in offered if recipe not in gated)
            limits = {recipe.family: reason for recipe, reason in gated.items() if recipe.family not in families}
            if offered or not typed:
                rows.append(json_report.plain(found.info) | {"families": list(families), "gated": limits})
        environment = engine.environment()
    write_json(json_path, "backends", rows, environment)

    console = terminal.open_console()
    terminal.say(console, f"{environment['hardware']}, torch {environment['torch']}", "bold")
    cells = ((r["name"], r["version"], "no" if r["reason"] else r["hardware"], " ".join(r["families"])) for r in rows)
    console.print(terminal.table(("backend", "version", "runs", "recipes"), cells))
    console.print()
    for row in rows:
        if row["reason"]:
            terminal.say(
                console, f"{row['name']}: {row['reason']}" + f". To install it: {row['install']}" * bool(row["install"])
            )
        for family, reason in row["gated"].items():
            terminal.say(console, f"{row['name']}, {family}: {reason}")
    return 0


def explain(typed: str, process: Process, texts: Sequence[str], seed: int, json_path: Path | None) -> int:
    console, explanations = terminal.open_console(), []
    with process.engine() as engine:
        suite = "quick" if kind_of(typed) == "named" else "thorough"
        info, items, _ = _prepare(engine, typed, Request(texts), suite)
        for recipe in dict.fromkeys(item.recipe for item in items):
            explanations.append(ask(engine, info, "explain", info, recipe, seed))
            _show_explanation(console, explanations[-1], info.version)
        write_json(json_path, "explanations", explanations, engine.environment())
    if all(explanation.skipped for explanation in explanations):
        return 2
    return int(any(explanation.unexplained_blocks for explanation in explanations))


def _show_explanation(console: Any, found: Explanation, version: str) -> None:
    terminal.say(console, f"{found.backend} {version}".strip() + f"  {found.recipe}", "bold")
    if found.skipped:
        terminal.say(console, f"Skipped: {found.skipped}\n")
        return
    shown = [setting for setting in found.settings if not setting.default or not setting.routine]
    rows = (
        (
            "*" * (not s.default),
            s.about,
            s.value,
            f"DEFECT: {s.defect}"
            if s.defect
            else f"not settled: or {', '.join(s.alternatives)}" * bool(s.alternatives),
        )
        for s in shown
    )
    console.print(terminal.table(("", "knob (* differs from the reference)", "value", ""), rows))
    for line in (*found.policies, *found.remarks):
        terminal.say(console, line)
    fresh = f"{count(found.fresh_blocks, 'block')} of {count(found.fresh_cases, 'fresh case')}"
    if found.unexplained_blocks:
        terminal.say(
            console, f"unexplained: this nearest dialect misses {found.unexplained_blocks:,} of the {fresh}\n", "red"
        )
    else:
        terminal.say(console, f"Confirmed: '{found.reference}' gives the same bits on all {fresh}\n", "green")


def record(typed: str, path: Path, request: Request, process: Process) -> int:
    console, failures = terminal.open_console(), []
    with process.engine() as engine, terminal.progress_bar() as advance:
        info, items, notes = _prepare(engine, typed, request, "quick")
        items = [item for item in items if not item.source.id.startswith("every-code/")]

        def outputs() -> Iterator[tuple[Source, Task, Quantized, recording.About]]:
            for done, item in enumerate(items):
                advance(done, len(items), f"{item.recipe} {item.source.id}")
                try:
                    task, outcome, about = engine.call("output", Job(item.recipe, item.source, ()), info)
                except WorkerLost as lost:
                    failures.append(f"{item.recipe} {item.source.id}: {lost.text}")
                    continue
                if outcome.failure:
                    failures.append(f"{item.recipe} {item.source.id}: {outcome.failure.text}")
                yield from ((item.source, task, output, about) for output in outcome.outputs)

        saved = recording.write(path, info, engine.environment(), outputs())
    for line in (*notes, *(f"{info.name} failed on {failure}" for failure in failures)):
        terminal.say(console, line)
    declined = len(items) - saved - len(failures)
    recorded = f"Recorded {count(saved, 'case')} of {info.name} ({info.hardware}) in {path}"
    terminal.say(console, f"{recorded}; it declined {declined}" if declined else recorded)
    return int(bool(failures))


def accuracy(typed: str, request: Request, process: Process, json_path: Path | None) -> int:
    if not (request.suites or request.inputs):
        words = [word for item in request.cases for word in item.split(",")]
        cases = [
            w if "/" in w else f"{w}/1024x1024/fp32/{request.seed}"
            for w in words or ("normal", "uniform", "heavy-tails")
        ]
        request = replace(request, cases=cases)
    with process.engine() as engine, terminal.progress_bar() as advance:
        info, items, notes = _prepare(engine, typed, request, "quick")
        recipes: list[Recipe] = list(dict.fromkeys(item.recipe for item in items))
        rows = []
        for done, recipe in enumerate(recipes):
            advance(done, len(recipes), str(recipe))
            rows += ask(
                engine, info, "accuracy", info, [(item.recipe, item.source) for item in items if item.recipe == recipe]
            )
        write_json(json_path, "accuracy", rows, engine.environment())

    console, measured = terminal.open_console(), [row for row in rows if not row.skipped]
    cells = (
        (r.recipe, r.data, f"{r.mean_absolute:.4g}", f"{r.mean_relative:.4g}", f"{r.mse:.4g}", f"{r.sqnr_db:.2f}")
        for r in measured
    )
    headers = (f"recipe, by {info.name} ({info.hardware})", "data", "mean abs", "mean rel", "MSE", "SQNR dB")
    console.print(terminal.table(headers, cells, right=range(2, 6)))
    for line in dict.fromkeys((*notes, *(f"Skipped {row.data}: {row.skipped}" for row in rows if row.skipped))):
        terminal.say(console, line, "dim")
    return 0 if measured else 2


def prepare(typed: Sequence[str], may_download: bool, sources: Sequence[Path]) -> int:
    from ..emulation import prepare as preparing

    console = terminal.open_console()
    libraries = preparing.choose_libraries(typed)
    preparing.prepare_shim()
    for library in libraries:
        with terminal.progress_bar(log_steps=library.name) as advance:
            folder = preparing.prepare(library, may_download, sources, advance)
        terminal.say(console, f"{library.name} {library.version} is prepared in {folder}")
    if not libraries:
        terminal.say(
            console, "No library that needs a build is installed. Your own kernels can be emulated as they are"
        )
    return 0


def bench_kernels(texts: Sequence[str], size: int | None, json_path: Path | None) -> int:
    from ..bench import kernels

    recipes, environment = named_recipes(texts or kernels.RECIPES), storage.environment()
    size = size or kernels.usual_size()
    with terminal.progress_bar() as advance:
        rows = list(kernels.measure(recipes, size, advance))
    write_json(json_path, "timings", rows, environment)
    console = terminal.open_console()
    terminal.say(console, f"{environment['hardware']}, torch {environment['torch']}, {size}x{size} bf16", "bold")
    cells = (
        (
            r.recipe,
            r.backend,
            r.bits,
            *((f"{r.microseconds:,.1f}", f"{r.of_copy:.0%}", f"{r.ratio:.2f}") if r.microseconds else ()),
        )
        for r in rows
    )
    headers = ("recipe", "backend", "against the reference", "us", "of the copy's bandwidth", "time / first row's")
    console.print(terminal.table(headers, cells, right=(3, 4, 5)))
    return int(any(row.backend.startswith("inhouse") and row.bits != "identical" for row in rows))


def bench_harness(size: int | None, json_path: Path | None) -> int:
    from ..bench import harness, kernels

    console, environment, rows = terminal.open_console(), storage.environment(), []
    terminal.say(console, f"{environment['hardware']}, torch {environment['torch']}", "bold")
    for row in harness.measure(size or kernels.usual_size()):
        rows.append(row)
        terminal.say(console, f"{row.work}: {row.result}")
    write_json(json_path, "measurements", rows, environment)
    return 0
