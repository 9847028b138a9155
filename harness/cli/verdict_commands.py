"""The commands that end in a verdict and an exit code. `actions/verdicts.py` has what they do."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ...backends.errors import UsageError
from ...backends.version import VERSION
from .options import (
    Allow,
    BackendArgument,
    Findings,
    Inputs,
    Process,
    Recipes,
    Reports,
    Seed,
    Shard,
    chosen_device,
    grouped,
)

Require = Annotated[str, Option(metavar="identical|equivalent|valid", help="How alike a pair must be to pass.")]


@grouped
def survey(
    context: typer.Context,
    inputs: Inputs,
    reports: Reports,
    findings: Findings,
    process: Process,
    backend: Annotated[
        list[str] | None,
        Option("--backend", metavar="BACKEND", help="Compare only these, each of which must be tested. Repeatable."),
    ] = None,
    require_backends: Annotated[
        list[str] | None, Option(metavar="LIST", help="Fail unless these were tested. Names separated by commas.")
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
            example = f"samebits {context.invoked_subcommand} ... {context.obj[0]}"
            raise UsageError(f"options go after the command, as in {example}")
        return
    if version:
        print(f"samebits {VERSION}")
        return
    from .actions import verdicts

    mode = verdicts.mode_of(findings, require, pairs=True, alone=check)
    specs, mode = verdicts.as_a_survey(mode, backend or [], require_backends or [])
    raise typer.Exit(verdicts.run_and_report(context.obj, specs, inputs.request(), mode, (findings, process, reports)))


@grouped
def compare(
    context: typer.Context,
    a: BackendArgument,
    b: BackendArgument,
    inputs: Inputs,
    reports: Reports,
    findings: Findings,
    process: Process,
    require: Require = "identical",
) -> int:
    """Compare two backends. Passes when they give the same bits."""
    from .actions import verdicts

    mode = verdicts.mode_of(findings, require, pairs=True, alone=False)
    return verdicts.run_and_report(context.obj, [a, b], inputs.request(), mode, (findings, process, reports))


@grouped
def check(
    context: typer.Context,
    backend: BackendArgument,
    inputs: Inputs,
    reports: Reports,
    findings: Findings,
    process: Process,
) -> int:
    """Put one backend before the judge, on all case families and call variations. Passes when it is valid."""
    from .actions import verdicts

    mode = verdicts.mode_of(findings, "valid", pairs=False, alone=True)
    return verdicts.run_and_report(context.obj, [backend], inputs.request(), mode, (findings, process, reports))


@grouped
def gemm(
    context: typer.Context,
    reports: Reports,
    findings: Findings,
    process: Process,
    backends: Annotated[
        list[str] | None,
        Argument(
            help="Names or file.py:function; options follow commas. By default, every built-in GEMM.",
            show_default=False,
        ),
    ] = None,
    a: Annotated[str | None, Option("--a", metavar="RECIPE", help="How a is held: a recipe, bf16 or fp16.")] = None,
    b: Annotated[str | None, Option("--b", metavar="RECIPE", help="How b, the weight, is held.")] = None,
    suite: Annotated[
        str | None, Option(metavar="quick|thorough", help="Run all of its cases, however long it takes.")
    ] = None,
    cases: Annotated[
        list[str] | None, Option(metavar="LIST", help="Families, case ids or shapes such as 16x256x384.")
    ] = None,
    seed: Seed = 0,
    require: Require = "valid",
    require_backends: Annotated[
        list[str] | None, Option(metavar="LIST", help="Without BACKENDS: fail unless these were tested.")
    ] = None,
) -> int:
    """Judge kernels that multiply quantized matrices, exactly. Passes when each is valid."""
    from ..run.gemm_plan import GemmRequest
    from .actions import verdicts

    mode = verdicts.mode_of(findings, require, pairs=True, alone=True)
    request = GemmRequest(a, b, suite, cases or (), seed)
    options = (findings, process, reports)
    return verdicts.judge_gemms(context.obj, backends or [], require_backends or [], request, mode, options)


@grouped
def judge(
    context: typer.Context,
    file: Annotated[
        str, Argument(help="A safetensors file with x, codes, scales and maybe amax; options follow commas.")
    ],
    reports: Reports,
    recipe: Recipes = None,
    allow: Allow = None,
) -> int:
    """Judge the output of a kernel in any language. Passes when it is valid."""
    from ..subjects.naming import BackendSpec
    from .actions import verdicts

    if BackendSpec.parse(file).kind != "file":
        raise UsageError(f"{file}: judge takes a .safetensors file")
    findings = Findings(shrink=False, allow=allow)
    mode = verdicts.mode_of(findings, "valid", pairs=False, alone=True)
    options = (findings, Process(in_process=True), reports)
    return verdicts.run_and_report(context.obj, [file], Inputs(recipe).request(), mode, options)


@grouped
def audit(
    context: typer.Context,
    path: Annotated[
        Path, Argument(help="A quantized model: a folder, a .gguf file or a hub name.", show_default=False)
    ],
    reports: Reports,
    original: Annotated[
        Path | None, Option(metavar="PATH", help="The model before quantization, to hold each weight against.")
    ] = None,
    download: Annotated[bool, Option("--download", help="Fetch a hub name's files that are not in the cache.")] = False,
    tensors: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Only the modules that have a tensor of such a name. Repeatable.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    allow: Allow = None,
    shard: Shard = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda", help="By default, the GPU for a large model with its original.")
    ] = None,
) -> int:
    """Judge a quantized checkpoint. With the original, it passes only when every difference is explained."""
    from ..audit.run import AuditRequest
    from ..run.mode import allowed_causes
    from ..run.plan import parse_shard
    from .actions import verdicts

    allowed = allowed_causes(allow or ())
    request = AuditRequest(
        path, original, tensors or (), parse_shard(shard), strict, allowed, download, chosen_device(device)
    )
    return verdicts.audit_and_report(context.obj, request, reports)


@grouped
def replay(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A reproducer.", show_default=False)],
    reports: Reports,
    process: Process,
    backend: Annotated[
        list[str] | None,
        Option(metavar="BACKEND", help="Use this in place of its first backend, and the next in place of its second."),
    ] = None,
    allow: Allow = None,
) -> int:
    """Run a saved reproducer again. Passes once the finding is gone."""
    from .actions import verdicts

    return verdicts.replay(context.obj, file, backend or [], allow, process, reports)


@grouped
def merge(
    context: typer.Context, files: Annotated[list[Path], Argument(help="The shards' --json files.")], reports: Reports
) -> int:
    """Join the results of shards into one report. A missing shard fails it."""
    from .actions import verdicts

    return verdicts.merge(context.obj, files, reports)
