"""One result as plain lines. It fits a screen and reads without colour; the other renderings embed it."""

import re
import shlex
from collections.abc import Iterable

from .model import Cause, Excerpt, Result, Run, Stage, Verdict, is_case_id
from .words import count, harm_in_words, share

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")

LETTERS = {
    "x": "an element",
    "q": "its code's value",
    "b": "the block's amax",
    "T": "rounding to the input's dtype",
    "L": "the lowest code",
    "m": "the block's least value",
    "A": "the tensor's amax",
    "Q": "what b is scaled to, such as 6 or 448",
    "s": "the stored scale",
    "t": "the scale before rounding",
    "e": "the multiplier Q/b",
    "N": "Q times the largest scale, such as 2688",
    "G": "the tensor's scale that encodes, N over its amax",
    "D": "the tensor's scale that decodes, its amax over N",
    "rcp": "the GPU's approximate reciprocal",
    "g": "the gate",
    "u": "up",
    "r": "rsqrt(mean(x^2) + eps)",
    "w": "the weight",
    "H": "the Hadamard matrix with its signs",
}


def printable(text: str) -> str:
    """Tensor names and error text may hold anything. Control characters and line breaks are spelt out."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def describe(result: Result, run: Run | None = None, remarks: bool = True) -> list[str]:
    """Without `remarks` where the report gathers those of all its results."""
    names = " vs ".join(run.label(name) if run else name for name in result.backends)
    subject = result.case if result.module else f"{names}  case {result.title}"
    lines = [f"{result.verdict.upper()}  {result.recipe}  {subject}"]
    width = max((len(stage.field) for stage in result.stages), default=0)
    lines += [f"{stage.field:<{width}}  {_stage(stage)}" for stage in result.stages]
    if result.excerpt:
        lines += ["", *_excerpt(result.excerpt), ""]
    for cause in result.causes:
        lines.append(sentence(cause))
        if cause.reach and cause.verdict is not Verdict.ERROR:
            lines.append(f"  Reach: {cause.reach}. Harm: {harm_in_words(cause.harm, cause.verdict, cause.id)}")
        if cause.known:
            lines.append(f"  Known difference: {cause.known}")
    lines += formula_key(word for cause in result.causes for word in _formulas(cause))
    lines += result.reason.splitlines() if result.verdict is Verdict.ERROR else filter(None, [result.reason])
    lines += result.remarks if remarks else ()
    if command := _rerun(result, run):
        lines.append(f"Rerun: samebits {shlex.join(command)}")
    if result.script:
        lines.append(f"Standalone script: {result.script}")
    return [printable(line) for line in lines]


def formula_key(formulas: Iterable[str]) -> list[str]:
    """One line that says what the letters of these formulas stand for, or none if they have no letters."""
    used = {word for text in formulas if re.search("[*/=>]", text) for word in re.findall("[A-Za-z]+", text)}
    meanings = [f"{letter} is {meaning}" for letter, meaning in LETTERS.items() if letter in used]
    return [f"Key: {'; '.join(meanings)}"] if meanings else []


def _formulas(cause: Cause) -> list[str]:
    if cause.verdict is Verdict.ERROR:
        return []
    return [*(value for value in cause.shows.values() if value in cause.text), *re.findall(r"amax/Q", cause.text)]


def _rerun(result: Result, run: Run | None) -> list[str]:
    emulate = ["--emulate", run.environment["emulate"]] if run and "emulate" in run.environment else []
    if result.reproducer:
        named = [word for spec in result.replay_with for word in ("--backend", spec)]
        return ["replay", result.reproducer, *named, *emulate]
    chosen = ("--cases", result.case) if is_case_id(result.case) else result.input_options
    if not (run and result.causes and chosen):
        return []
    specs = {info.name: info.spec for info in run.backends}
    command = ["compare" if len(result.backends) == 2 else "check", *(specs.get(n, n) for n in result.backends)]
    if len(result.backends) == 2 and run.require != "identical":
        command += ["--require", run.require]
    return [*command, "--recipe", result.recipe, *chosen, *emulate]


def sentence(cause: Cause) -> str:
    lead = {
        Verdict.WRONG: f"{cause.backend} is wrong" if cause.backend else "Wrong",
        Verdict.ERROR: f"{cause.backend} failed" if cause.backend else "Not judged",
        Verdict.WARNING: "Warning",
        Verdict.DIALECT: "Both are valid",
        Verdict.EQUIVALENT: "Same values, other bits",
    }[cause.verdict]
    extent = f", {count(cause.blocks, 'block')}" if cause.blocks else ""
    return f"{lead}: {cause.text} [{cause.id}{extent}]"


def _stage(stage: Stage) -> str:
    if not stage.exposed:
        return f"not exposed {stage.detail}"
    if not stage.differing:
        return f"same    {stage.detail or format(stage.total, ',')}"
    if stage.total == 1 and stage.field in ("amax", "offset", "tensor scale", "global scale"):
        return f"differ  {stage.detail}"
    return f"differ  {stage.differing:,} of {stage.total:,} ({share(stage.differing, stage.total)}); {stage.detail}"


def _excerpt(excerpt: Excerpt) -> list[str]:
    shown = "" if len(excerpt.labels) == excerpt.size else f", {len(excerpt.labels)} of {excerpt.size} elements"
    lines = [f"{excerpt.position[0].upper()}{excerpt.position[1:]}{shown}"]
    width = max(len(side.backend) for side in excerpt.sides)
    for side in excerpt.sides:
        facts = [f"scale {side.scale_bits} = {side.scale:.10g}"]
        facts += [] if side.zero_point is None else [f"zero point {side.zero_point}"]
        facts += [] if side.tensor_scale is None else [f"tensor scale {side.tensor_scale:.10g}"]
        facts += ["(inferred, as are the codes)"] if side.inferred else []
        facts += [] if side.amax is None else [f"amax {side.amax:.10g}"]
        facts += [f"packed {side.packed}"] if side.packed else []
        lines.append(f"  {side.backend:<{width}}  {'  '.join(facts)}")

    columns = [[excerpt.axis, *excerpt.labels]]
    if excerpt.inputs:
        columns.append(["input" if excerpt.sides[0].scaled else "expected", *(f"{x: .10g}" for x in excerpt.inputs)])
    scaled = None
    for side in excerpt.sides:
        if side.scaled and (column := [f"{value: .8g}" for value in side.scaled]) != scaled:
            columns.append(["scaled", *(scaled := column)])
        columns.append([side.backend, *(f"{c} {v: .9g}" for c, v in zip(side.codes, side.values, strict=True))])
    widths = [max(map(len, column)) for column in columns]
    for mark, row in zip((False, *excerpt.marked), zip(*columns, strict=True), strict=True):
        cells = [row[0].rjust(widths[0]), *map(str.ljust, row[1:], widths[1:])]
        lines.append(f"{'>' if mark else ' '} {'  '.join(cells)}".rstrip())
    return lines
