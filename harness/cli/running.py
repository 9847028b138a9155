"""What the verdict commands do once their options are read."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends.errors import UsageError, choose
from ...backends.registry import backend_names
from ...backends.spec.recipes import Recipe
from ...reports import html, json_report, junit, markdown, terminal
from ...reports.model import REQUIREMENTS, Run
from ..run import known
from ..run.plan import Item, Plan, Request, make_plan, parse_shard
from ..run.runner import Mode, execute
from ..stored import storage
from ..stored.reproducer import Reproducer
from ..subjects.loading import canonical, split_specs
from .options import Findings, Process, Reports


def survey_backends(chosen: Sequence[str], required: Sequence[str]) -> tuple[list[str], list[str]]:
    insisted = split_specs(required)
    return list(dict.fromkeys([*(split_specs(chosen) or backend_names()), *insisted])), insisted


def mode(findings: Findings, require: str, **kind: Any) -> Mode:
    return Mode(
        require=choose(require, REQUIREMENTS, "requirement"),
        known=known.load(findings.known or (), findings.shipped),
        shard=parse_shard(findings.shard),
        out=findings.out if findings.shrink else None,
        **kind,
    )


def carry_out(
    arguments: Sequence[str], typed: Sequence[str], work: Request | Plan, mode: Mode, process: Process, reports: Reports
) -> int:
    specs = [canonical(spec) for spec in typed]
    if len(set(specs)) < len(specs):
        raise UsageError(f"{specs[0]} is named twice; to test one backend, use samebits check")
    _check_destinations(reports)
    with process.engine() as engine, terminal.progress_bar() as advance:
        plan, seed = work, 0
        if isinstance(plan, Request):
            suite, seed = "quick" if mode.survey else "thorough", plan.seed
            plan = make_plan(plan, specs, engine.gpu, suite, variations=mode.alone)
        index, count = mode.shard
        run = Run(shlex.join(["samebits", *arguments]), engine.environment(), (), (), seed, mode.require, mode.survey)
        run = execute(
            engine, specs, plan, mode, replace(run, shard=f"{index + 1}/{count}" if count > 1 else None), advance
        )
    return deliver(run, reports)


def replay(arguments: Sequence[str], file: Path, backend: str | None, process: Process, reports: Reports) -> int:
    saved = Reproducer.read(file)
    header, seen = saved.header, saved.header.environment
    specs = [backend or header.backends[0].spec, *(info.spec for info in header.backends[1:])]
    versions = " vs ".join(f"{info.name} {info.version}".strip() for info in header.backends)
    where = f"with torch {seen['torch']} on {seen['hardware']}"
    note = f"Saved as {header.cause} of {versions}, from {header.found_in}, {where}"
    plan = Plan([Item(Recipe.parse(header.recipe), saved, variation=header.variation)], [note])
    kind = mode(Findings(shrink=False), "identical", pairs=len(specs) == 2, alone=len(specs) == 1)
    return carry_out(arguments, specs, plan, kind, process, reports)


def _destinations(reports: Reports) -> list[tuple[Path, Any]]:
    renderers = {"json": json_report, "html": html, "junit": junit, "markdown": markdown}
    return [(path, renderer) for name, renderer in renderers.items() if (path := getattr(reports, name))]


def _check_destinations(reports: Reports) -> None:
    """Before the run, so that an hour's results are not lost to a typo."""
    for path, _ in _destinations(reports):
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.is_file() or not path.exists():
            storage.check_writable(path)


def deliver(run: Run, reports: Reports) -> int:
    try:
        for path, renderer in _destinations(reports):
            storage.write_file(path, renderer.render(run))
    finally:
        terminal.show(run, terminal.open_console(), reports.verbose)
    return run.exit_code
