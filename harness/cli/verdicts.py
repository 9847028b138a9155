"""The commands that end in a verdict and an exit code."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ...backends.errors import UsageError
from ...backends.version import VERSION
from .options import Backend, Findings, Inputs, Process, Recipes, Reports, grouped

Require = Annotated[str, Option(metavar="identical|equivalent|valid", help="How alike a pair must be to pass.")]


@grouped
def survey(
    context: typer.Context,
    inputs: Inputs,
    reports: Reports,
    findings: Findings,
    process: Process,
    backend: Annotated[
        list[str] | None, Option("--backend", metavar="BACKEND", help="Compare only these. Repeatable.")
    ] = None,
    require_backends: Annotated[
        list[str] | None, Option(metavar="LIST", help="Fail unless these ran. Names separated by commas.")
    ] = None,
    check: Annotated[bool, Option("--check", help="Also judge each backend alone, with call variations.")] = False,
    require: Require = "identical",
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Compare low-precision quantizers bit for bit, and say who is wrong and why.

    With no command, every pair of backends that runs here is compared on the quick cases.
    Exit 0: passed. Exit 1: a finding. Exit 2: bad usage or input, or nothing could be compared.
    """
    if context.invoked_subcommand:
        if context.obj[0].startswith("-"):
            raise UsageError(
                f"options go after the command, as in samebits {context.invoked_subcommand} ... {context.obj[0]}"
            )
        return
    if version:
        print(f"samebits {VERSION}")
        return
    from . import running

    specs, required = running.survey_backends(backend or [], require_backends or [])
    mode = running.mode(findings, require, pairs=True, alone=check, survey=True, required=required)
    raise typer.Exit(running.carry_out(context.obj, specs, inputs.request(), mode, process, reports))


@grouped
def compare(
    context: typer.Context,
    a: Backend,
    b: Backend,
    inputs: Inputs,
    reports: Reports,
    findings: Findings,
    process: Process,
    require: Require = "identical",
) -> int:
    """Compare two backends. Passes when they give the same bits."""
    from . import running

    mode = running.mode(findings, require, pairs=True, alone=False)
    return running.carry_out(context.obj, [a, b], inputs.request(), mode, process, reports)


@grouped
def check(
    context: typer.Context, backend: Backend, inputs: Inputs, reports: Reports, findings: Findings, process: Process
) -> int:
    """Put one backend before the judge, on all case families and call variations. Passes when it is valid."""
    from . import running

    mode = running.mode(findings, "valid", pairs=False, alone=True)
    return running.carry_out(context.obj, [backend], inputs.request(), mode, process, reports)


@grouped
def judge(
    context: typer.Context,
    file: Annotated[
        str, Argument(help="A safetensors file with x, codes, scales and maybe amax; options follow commas.")
    ],
    reports: Reports,
    recipe: Recipes = None,
) -> int:
    """Judge the output of a kernel in any language. Passes when it is valid."""
    from . import running

    if not file.partition(",")[0].endswith(".safetensors"):
        raise UsageError(f"{file}: judge takes a .safetensors file")
    mode = running.mode(Findings(shrink=False), "valid", pairs=False, alone=True)
    return running.carry_out(context.obj, [file], Inputs(recipe).request(), mode, Process(in_process=True), reports)


@grouped
def replay(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A reproducer.", show_default=False)],
    reports: Reports,
    process: Process,
    backend: Annotated[str | None, Option(metavar="BACKEND", help="Use this in place of its first backend.")] = None,
) -> int:
    """Run a saved reproducer again. Passes once the finding is gone."""
    from . import running

    return running.replay(context.obj, file, backend, process, reports)


@grouped
def merge(files: Annotated[list[Path], Argument(help="The shards' --json files.")], reports: Reports) -> int:
    """Join the results of shards into one report. A missing shard fails it."""
    from ...reports import json_report
    from ..run.merge import merge as merged
    from . import running

    return running.deliver(merged([json_report.read(file) for file in files]), reports)
