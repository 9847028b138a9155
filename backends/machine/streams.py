"""Calls on a side stream and from a CUDA graph. `call` works on a decoy's memory, which `refill` puts right."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..errors import one_line

Kept = TypeVar("Kept")


def behind_a_producer(call: Callable[[], Any], refill: Callable[[], object], keep: Callable[[Any], Kept]) -> Kept:
    """The input is still being written when the call is made, and `keep` copies the output with no synchronisation."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        keep(call())  # Fills the memory pool: cudaMalloc would synchronise.
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000)
        refill()
        kept = keep(call())
    torch.cuda.synchronize()
    return kept


def replayed(call: Callable[[], Any], refill: Callable[[], object], keep: Callable[[Any], Kept]) -> Kept:
    """Captured on the decoy's values, and replayed on the right ones."""
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            captured = call()
    torch.cuda.synchronize()
    refill()
    graph.replay()
    return keep(captured)


def refuse_unless_capturable(call: Callable[[], Any], keeps_to_the_stream: bool) -> None:
    """A capture that fails leaves the process's CUDA state broken, so find out beforehand."""
    if not keeps_to_the_stream:
        raise NotImplementedError("cannot be captured in a CUDA graph: it does not keep to the current stream")
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        raise NotImplementedError(f"cannot be captured in a CUDA graph: {one_line(error)}") from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
