# pyright: reportMissingImports=false
"""Timers."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Measurement:
    work: str
    result: str


def wall_seconds(*works: Callable[[], object], repeats: int = 5) -> list[float]:
    """Median wall times after a warm-up. The works take turns, so that drift in the machine hits all alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(repeats + 1):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def call_seconds(work: Callable[[], object], device: str) -> float:
    """One whole call. On a GPU: Triton's median over CUDA events, with the L2 cache emptied before each."""
    if device == "cpu":
        return wall_seconds(work, repeats=3)[0]
    from triton.testing import do_bench

    milliseconds: Any = do_bench(work, return_mode="median")
    return milliseconds / 1000
