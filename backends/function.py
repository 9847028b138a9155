"""A user's own kernel as a backend: a plain function from a tensor to a dict."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .adapters.base import needs
from .errors import UsageError, choose, one_line, parse_flag, parse_options
from .machine.hardware import missing_gpu
from .native.form import NativeForm
from .native.layouts import NIBBLE_ORDERS, SCALE_LAYOUTS
from .protocol import Availability, Quantized, Task
from .reference import unsupported_input
from .spec.formats import INPUT_DTYPES
from .spec.recipes import Recipe

FORM_OPTIONS = ("packed", "scales", "inverse")
OPTIONS = (*FORM_OPTIONS, "device", "dtypes", "dequantize")


def declared_form(options: Mapping[str, str]) -> NativeForm:
    """The form that the options `packed`, `scales` and `inverse` declare."""
    return NativeForm(
        packed=choose(options["packed"], NIBBLE_ORDERS, "nibble order") if "packed" in options else None,
        scales=choose(options.get("scales", "linear"), SCALE_LAYOUTS, "scale layout"),
        inverse=parse_flag(options.get("inverse", "false"), "inverse"),
    )


def check_form(form: NativeForm, recipe: Recipe) -> None:
    if form.packed and recipe.element.bits != 4:
        raise UsageError(f"packed= is for 4-bit codes, and {recipe} has {recipe.element.bits}-bit ones")
    if form.inverse and recipe.scale_format:
        raise UsageError(f"inverse= is for float32 scales, and {recipe} has {recipe.scale_format.name.upper()} ones")


class FunctionBackend:
    """`function(x)` returns the canonical fields, or the native form that the options declare.

    Parameters named `recipe`, `tokens` or `input_scales` are filled in from the task.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        options: Mapping[str, str],
        decoder: Callable[..., Any] | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self._form = declared_form(options)
        self.device = choose(options.get("device", "any"), ("any", "cpu", "cuda"), "device")
        typed = options["dtypes"].split("+") if "dtypes" in options else []
        names = {str(dtype).removeprefix("torch."): dtype for dtype in INPUT_DTYPES.values()} | INPUT_DTYPES
        self._dtypes = tuple(names[choose(name, names, "dtype")] for name in typed)
        self._decoder = decoder

    @staticmethod
    def load(target: str, options: str) -> "FunctionBackend":
        """From `path/to/file.py:function` or `package.module:function`."""
        place, _, attribute = target.rpartition(":")
        given = parse_options(options, OPTIONS, "function")
        module = _import(place)
        decoder = _function(module, given["dequantize"], place) if "dequantize" in given else None
        return FunctionBackend(target, _function(module, attribute, place), given, decoder)

    def availability(self) -> Availability:
        return Availability(reason=missing_gpu() if self.device == "cuda" else None)

    def offers(self, recipe: Recipe) -> bool:
        check_form(self._form, recipe)
        return True

    def declines(self, task: Task) -> str | None:
        return unsupported_input(task) or needs(task, dtypes=self._dtypes, empty=True)

    def form(self, task: Task) -> NativeForm:
        return self._form

    def native(self, task: Task) -> Any:
        x = task.x if "input_scales" in _parameters(self.function) else task.values
        return _call(self.function, x, task)

    def quantize(self, task: Task) -> Quantized:
        """The GPU is idle before and after, so a kernel on the wrong stream fails only the calls that test streams."""
        settle = torch.cuda.synchronize if task.x.is_cuda else lambda: None
        settle()
        native = self.native(task)
        settle()
        return self._form.read(native, task)

    def decodes(self, recipe: Recipe) -> bool:
        return self._decoder is not None

    def dequantize(self, task: Task, quantized: Quantized) -> torch.Tensor:
        if self._decoder is None:
            raise NotImplementedError("has no dequantize function")
        return _call(self._decoder, self._form.write(quantized, task), task)


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _call(function: Callable[..., Any], first: Any, task: Task) -> Any:
    extras = {"recipe": task.recipe, "tokens": task.tokens, "input_scales": task.input_scales}
    return function(first, **{name: value for name, value in extras.items() if name in _parameters(function)})


def _function(module: ModuleType, name: str, place: str) -> Callable[..., Any]:
    functions = {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("__")}
    if not functions:
        raise UsageError(f"{place} defines no function")
    return functions.get(name) or functions[choose(name, functions, f"function of {place}")]


def _import(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    is_file = path.suffix == ".py" or "/" in place
    if is_file and not path.is_file():
        raise UsageError(f"{place}: no such file")
    for folder in (Path.cwd(), path.parent) if is_file else (Path.cwd(),):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    try:
        return _import_file(path) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{place} failed to import: {one_line(error)}") from error


def _import_file(path: Path) -> ModuleType:
    name = f"samebits_user_{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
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
