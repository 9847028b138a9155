# pyright: reportMissingImports=false
"""Puts the repairs into Triton's interpreter, and takes them out again."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.runtime import autotuner, interpreter

from ....backends.errors import one_line
from ....backends.machine.hardware import has_gpu
from . import NotInterpreted, OutOfBounds, arithmetic, libdevice, syntax
from .memory import Memory

_Repair = tuple[Any, str, Callable[[Any], Any]]
"""An object, one of its attributes, and what makes the new value from the old."""

_NOT_THE_KERNELS = (str(Path(triton.__file__).parent), str(Path(__file__).parent), str(Path(np.__file__).parent))
_REWRITTEN: dict[Any, Any] = {}


def is_asked_for() -> bool:
    return knobs.runtime.interpret


class Launches:
    """While it is entered, kernels run with the repairs, and are counted."""

    def __init__(self) -> None:
        self.count = 0
        self.declined: NotInterpreted | None = None
        """It is kept, since a wrapper may catch it and fall back on other code."""
        self._before: list[tuple[Any, str, Any]] = []
        self._scopes: dict[int, Any] = {}
        """Triton's own changes to its language during one launch, by the module that they were made for."""

    def __enter__(self) -> Self:
        memory = Memory()
        builder = interpreter.InterpreterBuilder
        repairs: list[_Repair] = [
            *_lasting_repairs(),
            (interpreter, "_patch_lang", self._patching_once),
            (interpreter.GridExecutor, "__call__", self._declining),
            (interpreter.GridExecutor, "_init_args_hst", memory.noting_arguments),
            (builder, "create_int_to_ptr", memory.trusting),
            (builder, "create_masked_load", memory.loading),
            (builder, "create_masked_store", memory.storing),
        ]
        if is_asked_for() and not has_gpu():  # Wrappers often select their tensor's device.
            repairs.append((torch.cuda, "device", lambda _: nullcontext))
        if missing := [name for owner, name, _ in repairs if not hasattr(owner, name)]:
            entries = interpreter.InterpretedFunction, autotuner.Autotuner
            repairs = [(entry, "run", lambda _: _unknown_release(missing[0])) for entry in entries]
        for owner, name, repair in repairs:
            self._before.append((owner, name, getattr(owner, name)))
            setattr(owner, name, repair(getattr(owner, name)))
        return self

    def __exit__(self, *_: object) -> None:
        for owner, name, value in reversed(self._before):
            setattr(owner, name, value)

    def _declining(self, launch: Any) -> Any:
        def launch_or_decline(*arguments: Any, **keywords: Any) -> Any:
            self.count += 1
            try:
                return launch(*arguments, **keywords)
            except interpreter.InterpreterError as error:
                innermost, where = _innermost(error)
                if isinstance(innermost, OutOfBounds):
                    raise OutOfBounds(f"the kernel writes outside its tensors{where}") from None
                reason = str(innermost) if isinstance(innermost, NotInterpreted) else one_line(innermost)
                self.declined = NotInterpreted(f"Triton's interpreter stops{where}: {reason}")
                raise self.declined from error

        return launch_or_decline

    def _patching_once(self, patch: Any) -> Any:
        """Triton patches its whole language at every call of a device function, which takes most of its time."""

        def restore() -> None:
            while self._scopes:
                self._scopes.popitem()[1].restore()

        def patch_once(function: Any) -> Any:
            module = id(function.__globals__)
            if module not in self._scopes:
                self._scopes[module] = scope = patch(function)
                scope.set_attr(tl.dtype, "to_ir", lambda dtype, builder: dtype)
                scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
                scope.set_attr(interpreter.interpreter_builder, "get_bf16", arithmetic.bf16_constant)
            return SimpleNamespace(restore=restore)

        return patch_once


@cache
def _lasting_repairs() -> list[_Repair]:
    builder = interpreter.InterpreterBuilder
    setattr(interpreter, syntax.HELPERS, syntax)  # Triton copies its own globals into each kernel's.
    return [
        *((builder, name, repair) for name, repair in arithmetic.REPAIRS.items()),
        (builder, "create_extern_elementwise", lambda _: libdevice.call),
        (builder, "create_inline_asm", lambda _: libdevice.assembly),
        (interpreter.interpreter_builder, "options", lambda options: replace(options, sanitize_overflow=False)),
        (interpreter.ReduceScanOpInterface, "apply", arithmetic.reducing_in_float32),
        (interpreter.ReduceOps, "generic_reduce", arithmetic.keeping_types),
        (interpreter.ScanOps, "generic_scan", arithmetic.keeping_types),
        (interpreter, "_implicit_cvt", arithmetic.with_typed_scalars),
        (interpreter.FunctionRewriter, "ast_transformer", syntax.AsCompiled),
        (interpreter.InterpretedFunction, "rewritten_fn", lambda _: _REWRITTEN),
        # Timing needs a GPU, so the first configuration wins.
        (autotuner.Autotuner, "_bench", lambda _: lambda *arguments, **keywords: [0.0, 0.0, 0.0]),
    ]


def _unknown_release(missing: str) -> Callable[..., None]:
    def decline(*arguments: Any, **keywords: Any) -> None:
        release = f"Triton {triton.__version__}"
        raise NotInterpreted(f"samebits cannot repair the interpreter of {release}: it has no {missing}")

    return decline


def _innermost(error: BaseException) -> tuple[BaseException, str]:
    """The error within Triton's, and words for the innermost line of the user's own."""
    frames = []
    while isinstance(error, interpreter.InterpreterError) and error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_KERNELS)]
    where = f" at {own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else ""
    return error, where
