"""Results as JSON, and back. NaN and Inf, which JSON lacks, are written as strings."""

import dataclasses
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..backends.documents import read_json
from ..backends.errors import UsageError
from .findings import findings
from .model import Run, Verdict

FORMAT = 1
_MOST_ILLUSTRATED = 2000
T = TypeVar("T")


def render(run: Run) -> str:
    """`verdict` is `incomplete` where the results that there are would pass, and the run does not."""
    has_failures = any(run.status(result) == "failed" for result in run.results)
    incomplete = run.exit_code and run.verdict is not Verdict.SKIPPED and not has_failures
    head = {
        "format": FORMAT,
        "verdict": "incomplete" if incomplete else run.verdict,
        "exit_code": run.exit_code,
        "outcome": run.outcome,
    }
    return json.dumps(head | plain(_lean(run)), allow_nan=False, separators=(",", ":")) + "\n"


def read(path: Path) -> Run:
    document = read_json(path, dict)
    check_format(document, FORMAT, path, "results")
    try:
        return rebuild(Run, document)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: not samebits results, or damaged ({error})") from error


def _lean(run: Run) -> Run:
    """In a large run, a known difference keeps its block and its map only where it is the example."""
    if len(run.results) <= _MOST_ILLUSTRATED:
        return run
    kept = {finding.position for finding in findings(run)}
    results = (
        replace(result, excerpt=None, heat=()) if position not in kept and run.status(result) == "known" else result
        for position, result in enumerate(run.results)
    )
    return replace(run, results=tuple(results))


def check_format(document: Any, newest: int, path: Path, kind: str) -> None:
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, int) or found < 1:
        raise UsageError(f"{path}: has no format version, so it holds no samebits {kind}")
    if found > newest:
        raise UsageError(f"{path}: has format {found}, and this samebits reads up to {newest}; upgrade samebits")


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def rebuild(kind: type[T], value: Any) -> T:
    """The inverse of `plain`. It is not strict, so that the strings for NaN and Inf become floats again."""
    return msgspec.convert(value, kind, strict=False)
