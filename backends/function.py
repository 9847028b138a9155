"""A user's own kernel as a backend: a plain function from a tensor to a dict."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import NativeBackend, Standalone, needs
from .errors import UsageError, choose, parse_flag, parse_options
from .importing import import_function
from .machine.hardware import missing_gpu
from .machine.library import Availability
from .native.form import NativeForm
from .native.layouts import NIBBLE_ORDERS, SCALE_LAYOUTS
from .spec.formats import DTYPE_NAMES, INPUT_DTYPES
from .spec.quantized import Quantized
from .spec.recipes import Recipe
from .spec.task import ARGUMENTS, Task

FORM_OPTIONS = ("packed", "scales", "inverse")
FUNCTION_OPTIONS = (*FORM_OPTIONS, "device", "dtypes", "dequantize")

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in INPUT_DTYPES.values()} | INPUT_DTYPES


@dataclass(frozen=True)
class FunctionOptions:
    """How a function wants its input, and in what form it returns its output."""

    form: NativeForm
    device: str
    dtypes: tuple[torch.dtype, ...]
    """Empty for all."""

    @staticmethod
    def read(given: Mapping[str, Any]) -> "FunctionOptions":
        """From values as typed on the command line, or as Python keywords."""
        packed = choose(str(given["packed"]), NIBBLE_ORDERS, "nibble order") if "packed" in given else None
        layout = choose(str(given.get("scales", "linear")), SCALE_LAYOUTS, "scale layout")
        inverse = parse_flag(str(given.get("inverse", False)), "inverse")
        device = choose(str(given.get("device", "any")), ("any", "cpu", "cuda"), "device")
        return FunctionOptions(NativeForm(packed, layout, inverse), device, _dtypes(given.get("dtypes", ())))

    def __str__(self) -> str:
        """As on the command line."""
        words = []
        if self.form.scale_layout != "linear":
            words.append(f"scales={self.form.scale_layout}")
        if self.form.inverse:
            words.append("inverse=true")
        if self.device != "any":
            words.append(f"device={self.device}")
        if self.form.packed:
            words.append(f"packed={self.form.packed}")
        if self.dtypes:
            words.append("dtypes=" + "+".join(DTYPE_NAMES[dtype] for dtype in self.dtypes))
        return ",".join(words)


def _dtypes(given: Any) -> tuple[torch.dtype, ...]:
    items = given if isinstance(given, list | tuple) else str(given).split("+")
    return tuple(_DTYPES[choose(str(item).removeprefix("torch."), _DTYPES, "dtype")] for item in items)


def check_form(form: NativeForm, recipe: Recipe) -> None:
    if form.packed and recipe.element.bits != 4:
        raise UsageError(f"packed= is for 4-bit codes, and {recipe} has {recipe.element.bits}-bit ones")
    if form.inverse and recipe.scale_format:
        raise UsageError(f"inverse= is for float32 scales, and {recipe} has {recipe.scale_format.name.upper()} ones")


def unread_keys(name: str, keys: Iterable[Any], recipe: Recipe) -> tuple[str, ...]:
    """A remark, if a user's output has more than the recipe's fields. One of them may be a misspelt `amax`."""
    wanted = [each.name for each in recipe.fields]
    unread = sorted(str(key) for key in keys if key not in wanted and key != "amax")
    if not unread:
        return ()
    read = ", ".join(reversed(wanted))
    return (f"{name} has the unknown key {', '.join(map(repr, unread))}, which was not judged; the fields are {read}",)


class FunctionBackend(NativeBackend):
    """`function(x)` returns the canonical fields, or the native form that the options declare.

    Parameters that are named after one of the task's arguments, such as `recipe`, are filled in.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        options: FunctionOptions,
        decoder: Callable[..., Any] | None = None,
    ) -> None:
        self.name = name
        self.device = options.device
        self._function = function
        self._options = options
        self.takes_recipe = "recipe" in _parameters(function)
        self._decoder = decoder
        self._returned_keys: dict[Recipe, set[Any]] = defaultdict(set)

    @staticmethod
    def load(target: str, options: str, find: Callable[[str, str], Any] = import_function) -> "FunctionBackend":
        """From `path/to/file.py:function` or `package.module:function`."""
        place, colon, name = target.rpartition(":")
        if not colon:
            raise UsageError(f"name the function as well, as in {target}:quantize")
        given = parse_options(options, FUNCTION_OPTIONS, "function")
        decoder = find(place, given["dequantize"]) if "dequantize" in given else None
        return FunctionBackend(target, find(place, name), FunctionOptions.read(given), decoder)

    def availability(self) -> Availability:
        return Availability(reason=missing_gpu() if self.device == "cuda" else None)

    def offers(self, recipe: Recipe) -> bool:
        """Whatever its author says that it computes."""
        check_form(self._options.form, recipe)
        return True

    def limits(self, task: Task) -> str | None:
        return needs(task, dtypes=self._options.dtypes, empty=True)

    def form(self, task: Task) -> NativeForm:
        return self._options.form

    def bare_call(self, task: Task) -> Any:
        decodes_its_input = "input_scales" in _parameters(self._function)
        return _call(self._function, task.x if decodes_its_input else task.values, task)

    def quantize(self, task: Task) -> Quantized:
        """The GPU is idle before and after, so a kernel on the wrong stream fails only the calls that test streams."""
        if task.x.is_cuda:
            torch.cuda.synchronize()
        returned = self.bare_call(task)
        if task.x.is_cuda:
            torch.cuda.synchronize()
        output = self.canonical(returned, task)
        self._returned_keys[task.recipe] |= returned.keys()
        return output

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        return unread_keys(self.name, self._returned_keys[recipe], recipe)

    def declines_to_decode(self, task: Task) -> str | None:
        """`dtypes` is about the quantizer's input, which the decoder never sees."""
        return task.unsupported()

    def decodes(self, recipe: Recipe) -> bool:
        return self._decoder is not None

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        if self._decoder is None:
            return super().dequantize(task, quantized)
        return _call(self._decoder, self.form(task).write(quantized, task), task)

    def standalone(self, task: Task) -> Standalone | None:
        """None unless the function can be imported, and called with `x` alone."""
        place, _, name = self.name.rpartition(":")
        if not place or _parameters(self._function).keys() & set(ARGUMENTS):
            return None
        if place.endswith(".py"):
            source = f"import runpy\n\nquantize = runpy.run_path({place!r})[{name!r}]\n"
        else:
            source = f"from {place} import {name} as quantize\n"
        return Standalone(source, "quantize", {"x": task.x}, {}, self.form(task))


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _call(function: Callable[..., Any], first: Any, task: Task) -> Any:
    parameters = _parameters(function)
    return function(first, **{name: value for name, value in task.arguments().items() if name in parameters})
