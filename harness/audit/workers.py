"""Judges modules on every core: in forked processes, or in threads where a fork is not safe.

The work is many small calls of torch, so threads spend much of their time waiting for each other.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import torch

from ...backends.errors import UsageError

T = TypeVar("T")

_MOST_PROCESSES = 32
_MOST_ON_A_GPU = 8
_MOST_THREADS = 4
_LEAST_SHARE = 2**23
"""Bytes. Less is done before a worker has started."""
_BATCHES = 16
"""For each worker, so that they end together."""

_inherited: Callable[[int], object] | None = None


def in_parallel(work: Callable[[int], T], sizes: Sequence[int], on_a_gpu: bool) -> Generator[tuple[int, T], None, None]:
    """Each job's number and its result, as they end. A job's size is in bytes."""
    global _inherited
    threads = torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else threads
    count = min(threads, cores, _MOST_ON_A_GPU if on_a_gpu else _MOST_PROCESSES, sum(sizes) // _LEAST_SHARE)
    if count < 2:
        yield from ((job, work(job)) for job in range(len(sizes)))
        return
    _inherited = work
    torch.set_num_threads(1)
    pool = _pool(count)
    try:
        for future in as_completed([pool.submit(_do, batch) for batch in _batches(sizes, count * _BATCHES)]):
            yield from future.result()
    except BrokenProcessPool:
        raise UsageError("a worker was killed, perhaps for its memory; OMP_NUM_THREADS sets how many run") from None
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
        _inherited = None


def _pool(count: int) -> Executor:
    """A process that has started CUDA leaves its children unable to."""
    if sys.platform == "linux":
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _end_with_the_parent)
        if not pool.submit(_has_lost_cuda).result():
            return pool
        pool.shutdown()
    return ThreadPoolExecutor(min(count, _MOST_THREADS))


def _has_lost_cuda() -> bool:
    return torch.cuda._is_in_bad_fork()


def _batches(sizes: Sequence[int], count: int) -> list[range]:
    """Neighbours stay together, since they share what is worked out for a layer. Those that are long go first."""
    share = sum(sizes) / count
    batches: list[tuple[bool, range]] = []
    start = held = 0
    for job, size in enumerate(sizes):
        held += size
        if held >= share or job == len(sizes) - 1:
            batches.append((held < 3 * share, range(start, job + 1)))
            start, held = job + 1, 0
    return [batch for _, batch in sorted(batches, key=lambda each: each[0])]


def _do(batch: range) -> list:
    assert _inherited
    return [(job, _inherited(job)) for job in batch]


def _end_with_the_parent() -> None:
    """Ctrl-C ends a worker silently. So does the end of its parent, by whatever signal."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
