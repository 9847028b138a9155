"""Gives the functions and `Quantizer` objects that an assertion is handed the specs by which a run knows them."""

import inspect
import re
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ..backends.errors import UsageError, choose
from ..backends.function import FunctionBackend, FunctionOptions
from ..backends.gemm.function import GEMM_OPTIONS, FunctionGemm
from ..backends.gemm.registry import canonical_gemm
from ..backends.plugins import as_backend
from ..backends.protocol import Quantizer
from ..reports.model import MADE_UP
from .gemm.session import GemmSession
from .subjects.naming import canonical
from .trials.session import Session


def register(session: Session, backends: Sequence[Any], options: Mapping[str, Any]) -> list[str]:
    """A function that a command could import gets the spec that it would have there, so that a report can be rerun."""
    specs: list[str] = []
    for number, backend in enumerate(backends, 1):
        made_up = f"{MADE_UP}{number}>"
        if isinstance(backend, str):
            specs.append(canonical(backend))
        elif isinstance(backend, Quantizer):
            specs.append(made_up)
            session.add(made_up, as_backend(backend))
        else:
            spec = _spec_of(backend, options)
            name = spec.partition(",")[0] if spec else getattr(backend, "__name__", type(backend).__name__)
            specs.append(spec if spec and spec not in specs else f"{made_up}:{name}")
            function = FunctionBackend(name, backend, FunctionOptions.read(options), options.get("dequantize"))
            session.add(specs[-1], function)
    return specs


def register_gemm(session: GemmSession, backend: Any, options: Mapping[str, Any]) -> str:
    if isinstance(backend, str):
        if options:
            raise UsageError(
                f"{', '.join(options)}: these options are for a function; after a name, write NAME,key=value"
            )
        return canonical_gemm(backend)
    typed = {
        choose(re.sub(r"^([ab])_", r"\1.", key), GEMM_OPTIONS, "GEMM option"): (
            "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        )
        for key, value in options.items()
    }
    place, name = _where_defined(backend)
    name = f"{place}:{name}" if place else getattr(backend, "__name__", type(backend).__name__)
    spec = ",".join([name, *(f"{key}={value}" for key, value in typed.items())]) if place else f"{MADE_UP}1>:{name}"
    session.add(spec, FunctionGemm(name, backend, typed))
    return spec


def spec_for_a_worker(backend: Any, options: Mapping[str, Any]) -> str:
    spec = canonical(backend) if isinstance(backend, str) else _spec_of(backend, options)
    if spec is None:
        raise UsageError(
            f"emulate= imports {backend!r} in a worker, so it must be a function at the top level of a file, and "
            "dequantize one of the same file"
        )
    return spec


def _spec_of(function: object, options: Mapping[str, Any]) -> str | None:
    place, name = _where_defined(function)
    if not place:
        return None
    words = [f"{place}:{name}", str(FunctionOptions.read(options))]
    if decoder := options.get("dequantize"):
        decoders_place, decoders_name = _where_defined(decoder)
        if decoders_place != place:
            return None
        words.append(f"dequantize={decoders_name}")
    return ",".join(filter(None, words))


def _where_defined(function: object) -> tuple[str, str]:
    """Its module, if another process can import that by name, or else its file; and its name there."""
    module = inspect.getmodule(function)
    names = [name for name, value in vars(module).items() if value is function] if module else []
    file = getattr(module, "__file__", None)
    if module is None or not names or not file or "," in file:
        return "", ""
    if module.__package__ and PathFinder.find_spec(module.__package__.partition(".")[0]):
        return module.__name__, names[0]
    path = Path(file).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path), names[0]
