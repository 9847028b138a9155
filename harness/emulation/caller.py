"""Calls a backend under emulation. It turns refusals into skips, and says what a result rests on."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ...backends.errors import UsageError
from ...backends.machine.hardware import EMULATED_BLACKWELL
from ...backends.machine.library import Availability
from ...backends.spec import Quantized, Recipe, Task
from ..subjects.caller import Caller
from ..subjects.outcome import BrokenContext, Outcome
from ..subjects.raised import wait_for_the_gpu
from ..subjects.remote import RemoteCaller
from .journal import Journal, JournalEntry
from .libraries import LIBRARIES

_NO_CODE = re.compile(r"no kernel image is available|NO_BINARY_FOR_GPU")


def emulated(caller: Caller, journal: Journal) -> Caller:
    if isinstance(caller, RemoteCaller):
        raise UsageError("python= and --emulate do not combine: record the backend with that environment's samebits")
    return caller if caller.backend.replays else EmulatedCaller(caller, journal)


class EmulatedCaller(Caller):
    def __init__(self, caller: Caller, journal: Journal) -> None:
        super().__init__(caller.backend)
        self.folder = caller.folder
        self._journal = journal
        self._library = next((library for library in LIBRARIES if self.name in library.backends), None)
        self._remarks: dict[Recipe, dict[str, None]] = defaultdict(dict)
        self._took_input: set[Recipe] = set()

    def availability(self) -> Availability:
        found = super().availability()
        if self._library and found.version and (reason := self._library.unprepared()):
            return replace(found, reason=reason, install="")
        return found

    def cannot_run(self, recipe: Recipe) -> str | None:
        return self._outside_the_build(recipe) or super().cannot_run(recipe)

    def declines(self, task: Task) -> str | None:
        return self._outside_the_build(task.recipe) or super().declines(task)

    def quantize(self, task: Task, variation: str | None) -> Outcome:
        return self._journaled(task, partial(super().quantize, task, variation))

    def dequantize(self, task: Task, quantized: Quantized) -> Outcome:
        return self._journaled(task, partial(super().dequantize, task, quantized))

    def hardware(self, device: str) -> str:
        return EMULATED_BLACKWELL if self._is_emulated(device) else super().hardware(device)

    def remarks(self, recipe: Recipe, device: str) -> tuple[str, ...]:
        if not self._remarks[recipe] and self._is_emulated(device) and recipe in self._took_input:
            return ("ran no kernel with Blackwell code, so emulation has shown nothing about it",)
        return tuple(self._remarks[recipe])

    def _is_emulated(self, device: str) -> bool:
        return device == "cuda" and self.backend.may_use_blackwell

    def _outside_the_build(self, recipe: Recipe) -> str | None:
        return self._library.declines(recipe) if self._library else None

    def _journaled(self, task: Task, call: Callable[[], Outcome]) -> Outcome:
        if reason := self._outside_the_build(task.recipe):
            return Outcome(refusal=reason)
        self._journal.begin()
        try:
            outcome = call()
            wait_for_the_gpu()
        except BrokenContext as broken:
            # A kernel may have faulted on what a refused one left unwritten.
            if reason := _refusal(self._journal.end(), Outcome()):
                raise BrokenContext(f"{broken}; before that, {reason}") from broken
            raise
        entry = self._journal.end()
        if reason := _refusal(entry, outcome):
            return Outcome(refusal=f"cannot be emulated: {reason}")
        if outcome.outputs and task.x.numel():
            self._took_input.add(task.recipe)
        self._remarks[task.recipe] |= dict.fromkeys(_remarks(entry))
        return outcome


def _refusal(entry: JournalEntry, outcome: Outcome) -> str | None:
    """Whatever the call returned or raised after a refusal means nothing."""
    for kernel in entry.kernels:
        if kernel.refusal:
            return f"kernel {_plain_name(kernel.function)} is refused, since {kernel.refusal}"
    if entry.refusals:
        return entry.refusals[0]
    if outcome.failure and _NO_CODE.search(outcome.failure.text):
        return "it launches machine code that was not built for sm_100a under emulation; build it at its first call"
    return None


def _remarks(entry: JournalEntry) -> list[str]:
    remarks = [f"ran as {EMULATED_BLACKWELL}"] if entry.kernels else []
    for instruction in sorted({instruction for kernel in entry.kernels for instruction in kernel.approximate}):
        remarks.append(f"ran a kernel with the approximate instruction {instruction}, whose bits are Hopper's")
    return remarks + entry.remarks


def _plain_name(symbol: str) -> str:
    """Without its return type, namespaces and arguments."""
    name = torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol
    name = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return re.split(r"::|\s", name)[-1]
