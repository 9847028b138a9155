"""Tells from its code whether a user's function keeps a Triton kernel for a GPU, and takes another path on a CPU."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

TAKES_ANOTHER_PATH = (
    "since on a CPU it bypasses its Triton kernel. Call the kernel directly, or declare device=cpu to "
    "test the other path"
)

_SIGNS_OF_A_BRANCH = {"is_cuda", "is_cpu", "is_available", "cuda"}
_MOST_FUNCTIONS = 200


def keeps_a_kernel_for_a_gpu(function: Callable[..., Any]) -> bool:
    """Whether it, or what it calls by name, both names a Triton kernel and asks what device it is on."""
    reached = [function]
    words: set[str] = set()
    names_a_kernel = False
    for each in reached:
        each = inspect.unwrap(each.func if isinstance(each, partial) else each)
        package = (type(each) if not isinstance(each, FunctionType) else each).__module__ or ""
        if package.startswith("triton."):
            names_a_kernel |= hasattr(each, "run")
        elif isinstance(each, FunctionType) and package.partition(".")[0] != "torch" and len(reached) < _MOST_FUNCTIONS:
            own = set(_words_of(each.__code__))
            words |= own
            reached += [found for found in _named(each, own) if not any(found is known for known in reached)]
    return names_a_kernel and not words.isdisjoint(_SIGNS_OF_A_BRANCH)


def _words_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_of(constant)
        elif isinstance(constant, str):
            yield constant


def _named(function: FunctionType, words: set[str]) -> Iterator[Any]:
    """The globals that it names, and their attributes where they are modules."""
    for value in (function.__globals__[word] for word in words if word in function.__globals__):
        if isinstance(value, ModuleType):
            yield from (vars(value)[word] for word in words if word in vars(value))
        else:
            yield value
