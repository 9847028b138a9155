"""Results as JSON, and back. NaN and Inf, which JSON lacks, are written as strings."""

import dataclasses
import json
import math
import types
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from ..backends.errors import UsageError, one_line
from .model import Run

FORMAT = 1
T = TypeVar("T")


def render(run: Run) -> str:
    head = {"format": FORMAT, "verdict": run.verdict, "exit_code": run.exit_code}
    return json.dumps(head | plain(run), allow_nan=False) + "\n"


def read(path: Path) -> Run:
    try:
        document = json.loads(path.read_bytes())
        check_format(document, FORMAT, path, "results")
        return rebuild(Run, document)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{path}: not samebits results, or damaged ({one_line(error)})") from error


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
    """The inverse of `plain`."""
    return _rebuild(kind, value)


def _rebuild(kind: Any, value: Any) -> Any:
    if get_origin(kind) is types.UnionType:
        return None if value is None else _rebuild(get_args(kind)[0], value)
    if get_origin(kind) is tuple:
        return tuple(_rebuild(get_args(kind)[0], item) for item in value)
    if hints := _hints(kind):
        return kind(**{name: _rebuild(hint, value[name]) for name, hint in hints.items() if name in value})
    return kind(value)


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
