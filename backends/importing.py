"""Finds a user's function in a file or a module."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError, choose, one_line


def import_function(place: str, name: str) -> Callable[..., Any]:
    """`place` is a file's path or a module's name."""
    members = vars(_import(place))
    functions = {key: value for key, value in members.items() if callable(value) and not key.startswith("__")}
    if not functions:
        raise UsageError(f"{place} defines no function")
    return functions.get(name) or functions[choose(name, functions, f"function of {place}")]


def import_statement(place: str, name: str, alias: str) -> str:
    """Source text for a standalone script, which finds the function and what it imports as `import_function` does."""
    if not place.endswith(".py"):
        return f"import sys\n\nsys.path.append('.')\nfrom {place} import {name} as {alias}\n"
    folders = list(dict.fromkeys([".", str(Path(place).parent)]))
    return f"import runpy\nimport sys\n\nsys.path += {folders!r}\n{alias} = runpy.run_path({place!r})[{name!r}]\n"


def _import(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    is_file = path.suffix == ".py" or "/" in place
    if is_file and not path.is_file():
        raise UsageError(f"{place}: no such file")
    folders = [Path.cwd(), path.parent] if is_file else [Path.cwd()]
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    try:
        return _import_file(path) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{place} failed to import: {one_line(error)}") from error


def _import_file(path: Path) -> ModuleType:
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()
    name = f"samebits_user_{path.stem}_{digest[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError("not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
