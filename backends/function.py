"""A user's own kernel as a backend: a plain function from a tensor to what it quantizes that to."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import NativeBackend, Standalone, needs, seed_torch, with_signs
from .errors import UsageError, choose, parse_options
from .importing import import_function, import_statement
from .machine.hardware import missing_gpu
from .machine.library import Availability
from .native.form import NativeForm
from .native.options import FORM_OPTIONS, check_form, form_words, read_form
from .native.returned import by_name
from .native.shapes import FormError
from .native.two_ways import COLUMNWISE
from .spec import Quantized, Recipe, Task
from .spec.formats import DTYPE_NAMES, INPUT_DTYPES
from .spec.operands import second_level
from .spec.task import ARGUMENTS

FUNCTION_OPTIONS = (*FORM_OPTIONS, "device", "dtypes", "ndim", "multiple", "dequantize")

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in INPUT_DTYPES.values()} | INPUT_DTYPES
_ALWAYS_FILLED = ("recipe", "tokens", "input_scales")
_NAMING = """

def by_name(x, **operands):
    out = quantize(x, **operands)
    return dict(zip({names!r}, out if isinstance(out, (tuple, list)) else [out]))
"""


@dataclass(frozen=True)
class FunctionOptions:
    """How a function wants its input, and in what form it returns its output."""

    form: NativeForm
    device: str
    dtypes: tuple[torch.dtype, ...]
    """Empty for all."""
    ndim: tuple[int, ...] = ()
    """The numbers of axes that it takes. Empty for all."""
    multiple: tuple[int, int] = (1, 1)
    """That of which the rows and the columns must be multiples."""

    @staticmethod
    def read(given: Mapping[str, Any]) -> "FunctionOptions":
        """From values as typed on the command line, or as Python keywords."""
        device = choose(str(given.get("device", "any")), ("any", "cpu", "cuda"), "device")
        ndim = _whole_numbers(given.get("ndim", ()), "+", "ndim takes numbers of axes, as in ndim=2 or ndim=2+3")
        hint = "multiple takes that of the columns, or of rows and columns, as in multiple=128 or multiple=16x128"
        multiple = _whole_numbers(given.get("multiple", 1), "x", hint)
        if len(multiple) not in (1, 2):
            raise UsageError(hint)
        rows, columns = multiple if len(multiple) == 2 else (1, *multiple)
        return FunctionOptions(read_form(given), device, _dtypes(given.get("dtypes", ())), ndim, (rows, columns))

    def __str__(self) -> str:
        """As on the command line."""
        words = form_words(self.form)
        if self.device != "any":
            words.append(f"device={self.device}")
        if self.dtypes:
            words.append("dtypes=" + "+".join(DTYPE_NAMES[dtype] for dtype in self.dtypes))
        if self.ndim:
            words.append("ndim=" + "+".join(map(str, self.ndim)))
        if self.multiple != (1, 1):
            words.append("multiple=" + "x".join(map(str, self.multiple)))
        return ",".join(words)

    def limits_on_shape(self, task: Task) -> str | None:
        if self.ndim and task.x.ndim not in self.ndim:
            return f"takes {' or '.join(map(str, self.ndim))} axes, not {task.x.ndim}"
        return needs(task, *self.multiple, empty=True)


def _whole_numbers(given: Any, separator: str, hint: str) -> tuple[int, ...]:
    items = [str(item).strip() for item in (given if isinstance(given, list | tuple) else str(given).split(separator))]
    if not all(re.fullmatch(r"[1-9]\d{0,8}", item, re.ASCII) for item in items):
        raise UsageError(f"{hint}, not {given!r}")
    return tuple(map(int, items))


def _dtypes(given: Any) -> tuple[torch.dtype, ...]:
    items = given if isinstance(given, list | tuple) else str(given).split("+")
    return tuple(_DTYPES[choose(str(item).removeprefix("torch."), _DTYPES, "dtype")] for item in items)


def unread_keys(name: str, keys: Iterable[Any], recipe: Recipe) -> tuple[str, ...]:
    """A remark, if a user's output has more than the recipe's fields. One of them may be a misspelt `amax`."""
    expected = [each.name for each in recipe.fields] + ["amax", "zero_points", "values", "_"]
    unread = sorted(key for key in map(str, keys) if key.removeprefix(COLUMNWISE) not in expected)
    if not unread:
        return ()
    read = ", ".join(each.name for each in reversed(recipe.fields) if not each.quiet)
    return (f"{name} has the unknown key {', '.join(map(repr, unread))}, which was not judged; the fields are {read}",)


def fake_remark(name: str, keys: Collection[Any]) -> tuple[str, ...]:
    if "values" not in keys or "codes" in keys:
        return ()
    return (f"{name} gives only values. Its scales and codes are not exposed; any that are shown were inferred",)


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
        self.declared_form = options.form
        self.device = options.device
        self.function = function
        self._options = options
        self.takes_recipe = "recipe" in _parameters(function)
        self.draws_from_torch = "seed" not in _parameters(function)
        self._decoder = decoder
        self._item_names: tuple[str, ...] = ()
        """What the items of its last result were taken for, unless that was a dict."""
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

    def cannot_run(self, recipe: Recipe) -> str | None:
        wanted = ("tensor_scale", "global_scale") if recipe.two_level else ("scales",)
        if recipe.given and not _filled(self.function, recipe) & set(wanted):
            return f"has no parameter named {' or '.join(wanted)}, through which scale=given would reach it"
        if missing := {"weight", "eps"}.intersection(recipe.operands) - _filled(self.function, recipe):
            return f"has no parameter named {min(missing)}, which before=rmsnorm needs"
        if self._options.form.plain and self._lacks_signs(recipe):
            return "has no parameter named signs, which it needs since only one of its outputs is transformed"
        return None

    def _lacks_signs(self, recipe: Recipe) -> bool:
        return "signs" in recipe.operands and "signs" not in _parameters(self.function)

    def _input(self, task: Task) -> Tensor:
        if self._lacks_signs(task.recipe):
            return with_signs(task)
        decodes_its_input = task.input_scales is None or "input_scales" in _parameters(self.function)
        return task.x if decodes_its_input else task.inputs

    def limits(self, task: Task) -> str | None:
        return needs(task, dtypes=self._options.dtypes, empty=True) or self._options.limits_on_shape(task)

    def form(self, task: Task) -> NativeForm:
        return self._options.form

    def bare_call(self, task: Task) -> Any:
        seed_torch(task)
        return self.function(self._input(task), **_arguments(self.function, task))

    def quantize(self, task: Task) -> Quantized:
        """The GPU is idle before and after, so a kernel on the wrong stream fails only the calls that test streams."""
        if task.x.is_cuda:
            torch.cuda.synchronize()
        returned = self.bare_call(task)
        if task.x.is_cuda:
            torch.cuda.synchronize()
        try:
            output = self.canonical(returned, task)
        except FormError as error:
            error.returned = returned
            raise
        names = tuple(by_name(returned, self._options.form.returns, task.recipe))
        self._returned_keys[task.recipe] |= set(names)
        self._item_names = () if isinstance(returned, Mapping) else names
        return output

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        keys = self._returned_keys[recipe]
        return unread_keys(self.name, keys, recipe) + fake_remark(self.name, keys)

    def declines_to_decode(self, task: Task) -> str | None:
        """`dtypes` is about the quantizer's input, which the decoder never sees."""
        return task.unsupported() or self._options.limits_on_shape(task)

    def decodes(self, recipe: Recipe) -> bool:
        return self._decoder is not None

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        if self._decoder is None:
            return super().dequantize(task, quantized)
        form = self.form(task)
        decoded = self._decoder(form.write(quantized, task), **_arguments(self._decoder, task))
        return form.without_alignment(decoded, task)

    def standalone(self, task: Task) -> Standalone | None:
        """None unless the function can be imported, and called with tensors and numbers alone."""
        place, _, name = self.name.rpartition(":")
        arguments = _arguments(self.function, task)
        if not place or not all(isinstance(value, Tensor | float | int) for value in arguments.values()):
            return None
        source = import_statement(place, name, "quantize")
        numbers = {name: value for name, value in arguments.items() if not isinstance(value, Tensor)}
        operands = {"x": with_signs(task) if self._lacks_signs(task.recipe) else task.x}
        operands |= {name: value for name, value in arguments.items() if name not in numbers}
        if self._item_names:
            source += _NAMING.format(names=self.form(task).returns or self._item_names)
        called = "by_name" if self._item_names else "quantize"
        return Standalone(source, called, operands, numbers, self.form(task), task.seed)


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _filled(function: Callable[..., Any], recipe: Recipe) -> set[str]:
    """The parameters that get a value. One with a default keeps it, unless the recipe has such an operand."""
    others = list(_parameters(function).items())[1:]
    return {
        name
        for name, parameter in others
        if name in ARGUMENTS and (name in (*_ALWAYS_FILLED, *recipe.operands) or parameter.default is parameter.empty)
    }


def _arguments(function: Callable[..., Any], task: Task) -> dict[str, Any]:
    arguments = {name: getattr(task, name) for name in _filled(function, task.recipe)}
    if task.recipe.two_level and not task.recipe.given and arguments.keys() & {"tensor_scale", "global_scale"}:
        arguments |= {name: scale for name, scale in second_level(task).items() if name in arguments}
    return dict(sorted(arguments.items()))
