"""What adapters share.

An adapter names a plain function that calls the library, and the form in which the bytes come back. That function
imports what it needs and uses nothing of ours, so its source doubles as a standalone reproducer.
"""

import inspect
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import Any, ClassVar, Self
from unittest.mock import patch

import torch
from torch import Tensor

from ..base import NativeBackend, Standalone, needs, seed_torch, with_signs
from ..errors import choose, one_line, parse_options
from ..machine.hardware import BLACKWELL, missing_gpu
from ..machine.library import Availability, Library
from ..native.form import NativeForm
from ..reference.knobs import Dialect
from ..reference.libraries import DialectTable, check_conditions, dialect_from
from ..spec import Recipe, Task

FP8_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e4m3fnuz": "float8_e4m3fnuz"}
HALF = (torch.bfloat16, torch.float16)
_CANONICAL = NativeForm()


@dataclass(frozen=True)
class Call:
    """`function(x, **arguments)` returns a dict of tensors in `form`. The arguments are Python literals."""

    function: Callable[..., Mapping[str, Any]]
    arguments: Mapping[str, Any]
    form: NativeForm = _CANONICAL


class Adapter(NativeBackend):
    library: Library
    capability: tuple[int, int] | None = None
    """The least compute capability on which any of its recipes runs."""
    options: tuple[str, ...] = ()
    """Its constructor's arguments, which follow its name on the command line."""
    dialects: ClassVar[DialectTable] = {}
    """Where its arithmetic departs from the reference's, defects included. `samebits explain` finds this out."""
    conditions: tuple[str, ...] = ()
    """Words of its own in the keys of `dialects`, which its `dialect` supplies."""
    variables: tuple[str, ...] = ()
    """The prefixes of the environment variables that can change its bits."""
    draws_from_torch = True
    may_use_blackwell = False
    blackwell_only: tuple[str, ...] = ()
    """The recipe families that it runs on Blackwell alone."""
    never_run: tuple[str, ...] = ()
    """An offer that holds one of these words was written against its source, and has not been run."""
    helpers: tuple[Callable[..., Any], ...] = ()
    """Self-contained functions that its calls use, and that a standalone script therefore needs too."""
    switches: Mapping[str, str] = MappingProxyType({})
    """Environment variables that its options have set. They hold during each call, and no longer."""
    tried_on = "written against the source, not yet run"
    """For the manual: with which versions, and where, it has been run."""
    note = ""
    """For the manual."""

    def __init_subclass__(cls) -> None:
        check_conditions(cls.dialects, cls.__name__, cls.conditions)

    @classmethod
    def with_options(cls, options: str) -> Self:
        given = parse_options(options, (*cls.options, "version"), cls.name)
        version = choose(given.pop("version", "supported"), ("supported", "any"), f"{cls.name} version")
        adapter = cls(**given)
        if version == "any":
            adapter.library = adapter.library.of_any_version()
        return adapter

    @abstractmethod
    def call(self, task: Task) -> Call: ...

    def operands(self, task: Task) -> dict[str, Tensor]:
        """The tensors that the call takes, by argument name: `x`, and the recipe's operands that it names."""
        recipe = task.recipe
        operands = {"x": task.x if recipe.blocking.flat or recipe.experts == "masked" else task.matrix}
        if recipe.operands:
            named = _parameters(self.call(task).function)
            operands |= {name: getattr(task, name) for name in recipe.operands if name in named and name != "eps"}
        if task.signs is not None:  # Transformer Engine and fouroversix have these built in.
            operands["x"] = with_signs(task, _built_in_signs(task.x.device)).reshape(operands["x"].shape)
        return operands

    def load(self) -> None:
        """For a library that is loaded in another way than by an import of its `module`."""

    def availability(self) -> Availability:
        found = self.library.availability(missing_gpu(self.capability) if self.device == "cuda" else None)
        try:
            if found.reason is None:
                self.load()
        except Exception as error:
            return self.library.broken(found.version, one_line(error))
        return found

    def ruled_out(self) -> str | None:
        wrong_hardware = missing_gpu(self.capability) if self.device == "cuda" else None
        return replace(self.library, module=None).availability(wrong_hardware).reason

    def cannot_run(self, recipe: Recipe) -> str | None:
        return missing_gpu(BLACKWELL) if recipe.family in self.blackwell_only else None

    def limits(self, task: Task) -> str | None:
        """By default it takes whole blocks, and no empty tensor."""
        return needs(task) if task.recipe.per_tensor else needs(task, task.grid.block_rows, task.grid.block_columns)

    def form(self, task: Task) -> NativeForm:
        return self.call(task).form

    def bare_call(self, task: Task) -> Mapping[str, Any]:
        call = self.call(task)
        seed_torch(task)
        if not self.switches:
            return call.function(**self.operands(task), **call.arguments)
        with patch.dict(os.environ, self.switches):
            return call.function(**self.operands(task), **call.arguments)

    def dialect(self, recipe: Recipe, device: str) -> Dialect:
        return dialect_from(self.dialects, recipe, device)

    def standalone(self, task: Task) -> Standalone:
        call = self.call(task)
        source = "\n\n".join(map(inspect.getsource, (*self.helpers, call.function)))
        if self.switches:
            source = f"import os\n\nos.environ.update({dict(self.switches)!r})\n\n\n{source}"
        return Standalone(source, call.function.__name__, self.operands(task), call.arguments, call.form, task.seed)


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


@cache
def _built_in_signs(device: torch.device) -> Tensor:
    return torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"], device=device)
