"""What a worker holds. A `Session` hosts quantizers, and a `GemmSession` GEMMs."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ...backends.errors import one_line
from ...backends.machine import hardware
from ...backends.machine.environment import describe_environment
from ...backends.registry import library_variables
from ...cases.source import Source
from ...reports.model import Cause, Result, Verdict
from ..subjects.raised import wait_for_the_gpu
from ..subjects.subject import Restriction
from ..subjects.worker import Watch
from .jobs import AnyJob, Description


class Host(ABC):
    def __init__(self, watch: Watch, device: str | None = None, environment: Mapping[str, str] | None = None) -> None:
        self.device = device or hardware.best_device()
        self._watch = watch
        self._own_environment = dict(environment or {})

    def environment(self) -> dict[str, str]:
        return self._environment

    def notes(self) -> list[str]:
        return []

    @abstractmethod
    def describe(self, spec: str, recipes: Sequence[Any], taken: Sequence[str] = ()) -> Description:
        """A backend whose name is `taken` goes by all that was typed, options included."""

    @abstractmethod
    def run(self, job: AnyJob, names: Mapping[str, str], restrictions: Mapping[str, Restriction]) -> list[Result]:
        """`names` is by spec, and `restrictions` by name."""

    @cached_property
    def _environment(self) -> dict[str, str]:
        found = describe_environment(library_variables())
        if self.device == "cpu":
            found["hardware"] = hardware.describe_cpu()
        return found | self._own_environment


def free_name(own: str, spec: str, taken: Sequence[str]) -> str:
    names = (own, spec, f"{spec} ({len(taken) + 1})")
    return next((name for name in names if name not in taken), own)


def own_failure(blank: Result, error: Exception) -> Result:
    """A fault of our own costs this result, and not the run."""
    wait_for_the_gpu()
    cause = Cause("exception", Verdict.ERROR, f"samebits itself raised {one_line(error)}", "samebits")
    return replace(blank, reason=traceback.format_exc(-3)).with_causes([cause], Verdict.ERROR)


@contextmanager
def threads_for(source: Source[Any, Any] | None) -> Iterator[None]:
    """One thread for a small input, or for probes. On a busy machine, waking the others costs more than the work."""
    threads = torch.get_num_threads()
    if threads == 1 or (source is not None and not source.is_small):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
