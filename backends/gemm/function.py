"""A user's own GEMM as a backend."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UsageError, choose, parse_options
from ..importing import import_function, import_statement
from ..machine.hardware import missing_gpu
from ..machine.library import Availability
from ..native.form import NativeForm
from ..native.options import check_form, read_form
from ..spec.formats import INPUT_DTYPES
from .arguments import parameter_names
from .kernel import Gemm, GemmKernel
from .product import Factor, Product
from .task import BOTH

_OF_A_FORM = ("packed", "scales", "zero_points", "inverse", "unsigned", "transposed", "align")
GEMM_OPTIONS = (*(f"{which}.{name}" for which in BOTH for name in _OF_A_FORM), "device", "multiple", "out_dtype")

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in INPUT_DTYPES.values()} | INPUT_DTYPES
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_LARGEST_MULTIPLE = 4096


class FunctionGemm(Gemm):
    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, str]) -> None:
        self.name = name
        self.function = function
        self.device = choose(options.get("device", "any"), ("any", "cpu", "cuda"), "device")
        a, b = (
            read_form({key[2:]: value for key, value in options.items() if key.startswith(f"{which}.")})
            for which in BOTH
        )
        dtype = options.get("out_dtype", "").removeprefix("torch.")
        self._kernel = GemmKernel(
            function,
            a=a,
            b=b,
            multiple=_multiple(options.get("multiple", "1")),
            out_dtype=_DTYPES[choose(dtype, _DTYPES, "out_dtype")] if dtype else None,
        )

    @staticmethod
    def load(target: str, options: str) -> "FunctionGemm":
        """From `path/to/file.py:function` or `package.module:function`."""
        place, colon, name = target.rpartition(":")
        if not colon:
            raise UsageError(f"name the function as well, as in {target}:matmul")
        given = parse_options(options, GEMM_OPTIONS, "GEMM")
        return FunctionGemm(target, import_function(place, name), given)

    def availability(self) -> Availability:
        return Availability(reason=self.ruled_out())

    def ruled_out(self) -> str | None:
        return missing_gpu() if self.device == "cuda" else None

    def kernel(self, product: Product, device: str) -> GemmKernel:
        """Whatever its author says that it computes."""
        for which, factor in zip(BOTH, (product.a, product.b), strict=True):
            _check_form(which, self._kernel.form(which), factor)
        self._check_parameters(product)
        return self._kernel

    def source(self, kernel: GemmKernel) -> str | None:
        place, _, name = self.name.rpartition(":")
        return import_statement(place, name, "gemm") if place else None

    def _check_parameters(self, product: Product) -> None:
        kernel = self._kernel
        names = parameter_names(product)
        try:
            parameters = kernel.parameters
        except (TypeError, ValueError):
            raise UsageError(f"{self.name} has no signature; wrap it in a function of {', '.join(names)}") from None
        for name, parameter in parameters.items():
            if name not in names and parameter.default is parameter.empty and parameter.kind not in _VARIADIC:
                raise UsageError(
                    f"{self.name} has the parameter {name}, which nothing fills for {product}; give it a default, or "
                    f"name it one of {', '.join(names)}"
                )
        if {"a", "x"} <= parameters.keys():
            raise UsageError(f"{self.name} has both a and x; a gets codes, and x is for a layer that makes its own")
        for choices in _needed(product, kernel.takes_x):
            if not parameters.keys() & choices:
                raise UsageError(f"{self.name} has no parameter named {' or '.join(choices)}, which {product} needs")
        if kernel.takes_x and product.a.is_quantized and product.a.recipe.blocking.flat:
            raise UsageError(f"{self.name} takes x, and no layer quantizes its input by {product.a}")


def _needed(product: Product, takes_x: bool) -> list[tuple[str, ...]]:
    """The parameters without which no function could give the result. One of each tuple is enough."""
    needed: list[tuple[str, ...]] = [("a", "x"), ("b",)]
    for name in parameter_names(product):
        is_its_own_work = takes_x and name.startswith("a_")
        if name.endswith(("_scales", "_zero_points")) and not is_its_own_work:
            needed.append((name,))
        elif name.endswith("_tensor_scale") and not is_its_own_work:
            needed.append((name, name.replace("tensor", "global")))
    return [*needed, ("offsets",)] if product.experts == "offsets" else needed


def _check_form(which: str, form: NativeForm, factor: Factor) -> None:
    if factor.dtype:
        if form not in (NativeForm(), NativeForm(transposed=True)):
            raise UsageError(f"{which} is plain {factor}, so of its options only {which}.transposed applies")
        return
    if factor.recipe.blocking.flat and form.scale_layout != "linear":
        raise UsageError(f"{which}.scales={form.scale_layout} is not for {factor}, whose scales have no layout")
    try:
        check_form(form, factor.recipe)
    except UsageError as error:
        raise UsageError(f"{which}.{error}") from None


def _multiple(typed: str) -> tuple[int, int, int]:
    """From K, NxK or MxNxK."""
    words = typed.lower().split("x")
    if len(words) > 3 or not all(
        re.fullmatch(r"[1-9]\d{0,3}", word, re.ASCII) and int(word) <= _LARGEST_MULTIPLE for word in words
    ):
        raise UsageError(
            f"multiple takes that of K, of NxK or of MxNxK, up to {_LARGEST_MULTIPLE}, as in 16x128, not {typed!r}"
        )
    m, n, k = [1, 1, *map(int, words)][-3:]
    return m, n, k
