"""A session whose backends run under emulation. It turns refusals into skips, and says what a result rests on."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from ...backends.errors import UsageError
from ...backends.machine.hardware import EMULATED_BLACKWELL
from ...backends.protocol import Availability, Quantizer, Task
from ...backends.registry import BUILT_IN
from ...backends.spec.recipes import Recipe
from ..stored.output_file import OutputFile
from ..stored.recording import Recording
from ..subjects import calls
from ..subjects.calls import Outcome
from ..subjects.remote import RemoteBackend
from ..subjects.subject import Subject, Watch
from ..trials.session import Session
from . import NAME
from .journal import Entry, Journal
from .libraries import LIBRARIES

_BUILT_IN_WITH_BLACKWELL_CODE = (
    "inhouse_cuda",
    "fouroversix_triton",
    "fouroversix_cuda",
    "flashinfer",
    "transformer_engine",
)
_NO_CODE = re.compile(r"no kernel image is available|NO_BINARY_FOR_GPU")


class EmulatedSession(Session):
    def __init__(self, watch: Watch, device: str | None, journal: Journal) -> None:
        super().__init__(watch, device)
        self._journal = journal

    def new_subject(self, backend: Quantizer, name: str) -> Subject:
        if isinstance(backend, RemoteBackend):
            raise UsageError(
                "python= and --emulate do not combine: record the backend with that environment's samebits"
            )
        if isinstance(backend, Recording | OutputFile):
            return super().new_subject(backend, name)
        return EmulatedSubject(backend, name, self.device, self._watch, self._journal)

    def environment(self) -> dict[str, str]:
        return super().environment() | {
            "hardware": f"{torch.cuda.get_device_name()} ({EMULATED_BLACKWELL})",
            "emulate": NAME,
        }


class EmulatedSubject(Subject):
    def __init__(self, backend: Quantizer, name: str, device: str, watch: Watch, journal: Journal) -> None:
        super().__init__(backend, name, device, watch)
        self._journal = journal
        self._library = next((library for library in LIBRARIES if backend.name in library.backends), None)
        self._remarks: dict[Recipe, dict[str, None]] = defaultdict(dict)
        self._took_input: set[Recipe] = set()

    @property
    def _is_emulated(self) -> bool:
        """The user's own code is taken to be."""
        name = self.backend.name.partition(",")[0]
        return self.own_device == "cuda" and (name in _BUILT_IN_WITH_BLACKWELL_CODE or name not in BUILT_IN)

    @property
    def hardware(self) -> str:
        return EMULATED_BLACKWELL if self._is_emulated else super().hardware

    def availability(self) -> Availability:
        found = super().availability()
        if self._library and found.version and (reason := self._library.unprepared()):
            return replace(found, reason=reason, install="")
        return found

    def declines(self, task: Task) -> str | None:
        return self._outside_the_build(task) or super().declines(task)

    def remarks(self, recipe: Recipe) -> tuple[str, ...]:
        said = list(self._remarks[recipe])
        if not said and self._is_emulated and recipe in self._took_input:
            said = ["ran no kernel with Blackwell code, so emulation has shown nothing about it"]
        return tuple(f"{self.name} {text}" for text in said)

    def _outside_the_build(self, task: Task) -> str | None:
        return self._library.declines(task.recipe) if self._library else None

    def _enter(self, method: str, task: Task, argument: Any) -> Outcome:
        if reason := self._outside_the_build(task):
            return Outcome(refusal=reason)
        self._journal.begin()
        try:
            outcome = super()._enter(method, task, argument)
            calls.wait_for_the_gpu()
        except calls.BrokenContext as broken:
            # A kernel may have faulted on what a refused one left unwritten.
            if reason := _refusal(self._journal.end(), Outcome()):
                raise calls.BrokenContext(f"{broken}; before that, {reason}") from broken
            raise
        entry = self._journal.end()
        if reason := _refusal(entry, outcome):
            return Outcome(refusal=f"cannot be emulated: {reason}")
        if outcome.outputs and task.x.numel():
            self._took_input.add(task.recipe)
        self._remarks[task.recipe] |= dict.fromkeys(_remarks(entry))
        return outcome


def _refusal(entry: Entry, outcome: Outcome) -> str | None:
    """Whatever the call returned or raised after a refusal means nothing."""
    for kernel in entry.kernels:
        if kernel.refusal:
            return f"kernel {_plain_name(kernel.function)} is refused, since {kernel.refusal}"
    if entry.refusals:
        return entry.refusals[0]
    if outcome.failure and _NO_CODE.search(outcome.failure.text):
        return "it launches machine code that was not built for sm_100a under emulation; build it at its first call"
    return None


def _remarks(entry: Entry) -> list[str]:
    remarks = [f"ran as {EMULATED_BLACKWELL}"] if entry.kernels else []
    for instruction in sorted({instruction for kernel in entry.kernels for instruction in kernel.approximate}):
        remarks.append(f"ran a kernel with the approximate instruction {instruction}, whose bits are Hopper's")
    return remarks + entry.remarks


def _plain_name(symbol: str) -> str:
    """Without its return type, namespaces and arguments."""
    name = torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol
    name = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return re.split(r"::|\s", name)[-1]
