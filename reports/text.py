"""One result's block view, and the command that shows it again. The lines read without colour."""

import shlex

from .model import Excerpt, Result, Run, Stage, is_case_id
from .words import printable, share

_NARROW_TERMINAL = 80


def block_view(result: Result, run: Run) -> list[str]:
    """A title, a line for each field that was compared, and one block."""
    names = " vs ".join(map(run.label, result.backends))
    subject = result.case if result.module else f"{names}  case {result.title}"
    lines = [f"{result.verdict.upper()}  {result.recipe}  {subject}"]
    width = max((len(stage.field) for stage in result.stages), default=0)
    lines += [f"{stage.field:<{width}}  {_stage(stage)}" for stage in result.stages]
    if result.excerpt:
        headings = [side.backend for side in result.excerpt.sides]
        if result.operation == "dequantize":
            headings = [run.info(name).decoder or name for name in headings]
        lines += ["", *_excerpt(result.excerpt, headings)]
    return [printable(line) for line in lines]


def rerun_lines(result: Result, run: Run) -> list[str]:
    lines = []
    if not all(run.info(name).can_be_typed for name in result.backends):
        lines.append(f"Rerun: pass cases={result.case!r} to this assertion")
    elif command := _rerun(result, run):
        lines.append(f"Rerun: samebits {shlex.join(command)}")
    if result.script:
        lines.append(f"Standalone script: {result.script}")
    return [printable(line) for line in lines]


def _rerun(result: Result, run: Run) -> list[str]:
    emulate = ["--emulate", run.environment["emulate"]] if "emulate" in run.environment else []
    if result.reproducer:
        named = [word for spec in result.replay_with for word in ("--backend", spec)]
        return ["replay", result.reproducer, *named, *emulate]
    chosen = ("--cases", result.case) if is_case_id(result.case) else result.input_options
    if not chosen:
        return []
    if result.is_of_a_gemm:
        a, b = result.recipe.split(" @ ")
        asked = ["--require", run.require] if len(result.backends) == 2 and run.require != "valid" else []
        return ["gemm", *(run.info(name).spec for name in result.backends), *asked, "--a", a, "--b", b, *chosen]
    command = ["compare" if len(result.backends) == 2 else "check", *(run.info(name).spec for name in result.backends)]
    if len(result.backends) == 2 and run.require != "identical":
        command += ["--require", run.require]
    return [*command, "--recipe", result.recipe, *chosen, *emulate]


def _stage(stage: Stage) -> str:
    if not stage.exposed:
        return f"not exposed {stage.detail}"
    if not stage.differing:
        return f"same    {stage.detail or format(stage.total, ',')}"
    if stage.total == 1 and stage.field in ("amax", "offset", "tensor scale", "global scale"):
        return f"differ  {stage.detail}"
    return f"differ  {stage.differing:,} of {stage.total:,} ({share(stage.differing, stage.total)}); {stage.detail}"


def _excerpt(excerpt: Excerpt, names: list[str]) -> list[str]:
    shown = "" if len(excerpt.labels) == excerpt.size else f", {len(excerpt.labels)} of {excerpt.size} elements"
    lines = [f"{excerpt.position[0].upper()}{excerpt.position[1:]}{shown}"]
    width = max(len(side.backend) for side in excerpt.sides)
    for side in (side for side in excerpt.sides if side.scale_bits):  # Plain values have none.
        facts = [f"scale {side.scale_bits} = {side.scale:.10g}"]
        facts += [] if side.zero_point is None else [f"zero point {round(side.zero_point, 3)}"]
        facts += [] if side.tensor_scale is None else [f"tensor scale {side.tensor_scale:.10g}"]
        facts += ["(inferred, as are the codes)"] if side.inferred else []
        facts += [] if side.amax is None else [f"amax {side.amax:.10g}"]
        facts += [f"packed {side.packed}"] if side.packed else []
        lines.append(f"  {side.backend:<{width}}  {'  '.join(facts)}")

    elements = _elements(excerpt, names)
    functions = [name.rpartition(":")[2] for name in names]
    if max(map(len, elements)) > _NARROW_TERMINAL and len(set(functions)) == len(functions):
        elements = _elements(excerpt, functions)  # With a file's path over a column, every row would be folded.
    return lines + elements


def _elements(excerpt: Excerpt, names: list[str]) -> list[str]:
    columns = [[excerpt.axis, *excerpt.labels]]
    if excerpt.inputs:
        columns.append(["input" if excerpt.sides[0].scaled else "expected", *(f"{x: .10g}" for x in excerpt.inputs)])
    scaled = None
    for name, side in zip(names, excerpt.sides, strict=True):
        if side.scaled and (column := [f"{value: .8g}" for value in side.scaled]) != scaled:
            columns.append(["scaled", *(scaled := column)])
        columns.append([name, *(f"{c} {v: .9g}" for c, v in zip(side.codes, side.values, strict=True))])
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for mark, row in zip((False, *excerpt.marked), zip(*columns, strict=True), strict=True):
        cells = [row[0].rjust(widths[0]), *map(str.ljust, row[1:], widths[1:])]
        lines.append(f"{'>' if mark else ' '} {'  '.join(cells)}".rstrip())
    return lines
