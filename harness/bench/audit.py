"""What `samebits audit` costs beside reading its files, and how that changes with cores, size and damage."""

import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ..audit.run import AuditRequest, audit
from .checkpoints import write_model
from .timing import Measurement, wall_seconds

_FORMATS = ("FP8", "NVFP4", "GPTQ")
_LAYERS = 32
_FEW_LAYERS = 3
_CORES = 8


class _Cost(NamedTuple):
    seconds: float
    gibibytes: float


def measure_audit(size: int) -> Iterator[Measurement]:
    """The model is half as wide as `size`."""
    width = max(size // 2048, 1) * 1024
    with tempfile.TemporaryDirectory() as root:
        yield from _beside_reading(Path(root) / "whole", width)
        yield from _on_the_cpu(Path(root), max(width // 2048, 1) * 1024)


def _beside_reading(root: Path, width: int) -> Iterator[Measurement]:
    original = write_model(root / "original", "original", width, _LAYERS)
    size = sum(path.stat().st_size for path in original.iterdir()) / 1e9
    (theirs,) = wall_seconds(partial(_read, original), repeats=1)
    for format in _FORMATS:
        folder = write_model(root / format, format, width, _LAYERS)
        (ours,) = wall_seconds(partial(_read, folder), repeats=1)
        alone, against = (_cost(AuditRequest(folder, each)).seconds for each in (None, original))
        yield Measurement(
            f"Audit {format} of a {size:.1f} GB original, on the {'GPU' if torch.cuda.device_count() else 'CPU'}",
            f"{against:.1f} s, {against / (ours + theirs):.2f}x the time of reading both; "
            f"alone {alone / ours:.2f}x the time of reading it",
        )
        shutil.rmtree(folder)
    shutil.rmtree(root)


def _on_the_cpu(root: Path, width: int) -> Iterator[Measurement]:
    def request(format: str, layers: int) -> AuditRequest:
        folders = (root / f"{name}-{layers}" for name in (format, "original"))
        made = [
            each if each.exists() else write_model(each, each.name.split("-")[0], width, layers) for each in folders
        ]
        return AuditRequest(made[0], made[1], device="cpu")

    cores = min(_CORES, os.cpu_count() or 1)
    one, many = (_cost(request("NVFP4", 10 * _FEW_LAYERS), each) for each in (1, cores))
    yield Measurement(
        f"Audit NVFP4 of width {width} on {cores} cores", f"{one.seconds / many.seconds:.1f}x one's speed"
    )
    small = _cost(request("NVFP4", _FEW_LAYERS), 1)
    yield Measurement("The same on one core, with ten times the layers", f"{one.seconds / small.seconds:.1f}x the time")
    for format in _FORMATS:
        cost = _cost(request(format, _FEW_LAYERS), 2)
        speed = 13 * width * width * _FEW_LAYERS / cost.seconds / 1e6
        yield Measurement(f"Audit {format} on two cores", f"{speed:.0f} M codes/s, at most {cost.gibibytes:.2f} GiB")
    for name, damage in _DAMAGES.items():
        folder = write_model(root / name, "NVFP4", width, _FEW_LAYERS, damage)
        cost = _cost(replace(request("NVFP4", _FEW_LAYERS), folder=folder), 1, "failed")
        yield Measurement(f"Audit NVFP4 with {name}", f"{cost.seconds / small.seconds:.1f}x the time of sound weights")


def _with_random_bytes(codes: Tensor, share: float) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    random = torch.randint(256, codes.shape, dtype=torch.uint8, generator=generator)
    return torch.where(torch.rand(codes.shape, generator=generator) < share, random, codes)


_DAMAGES = {
    "nibbles swapped": lambda codes: (codes >> 4) | (codes << 4),
    "random codes": partial(_with_random_bytes, share=1),
    "1% of its codes random": partial(_with_random_bytes, share=0.01),
}


def _read(folder: Path) -> None:
    """The library only maps a tensor, so it is copied."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                file.get_tensor(name).clone()


def _cost(request: AuditRequest, cores: int | None = None, expected: str = "passed") -> _Cost:
    """In a new process, which has yet to start its workers and its GPU."""
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_cost_here, request, cores, expected).result()


def _cost_here(request: AuditRequest, cores: int | None, expected: str) -> _Cost:
    """The memory is this process's peak, and its largest worker's for each worker. That counts shared pages often."""
    torch.set_num_threads(cores or torch.get_num_threads())
    start = time.perf_counter()
    if (outcome := audit(request).outcome) != expected:
        raise RuntimeError(f"the audit came out {outcome}, so its time would mean nothing")
    seconds = time.perf_counter() - start
    own, worker = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return _Cost(seconds, (own + worker * torch.get_num_threads()) / (2**30 if sys.platform == "darwin" else 2**20))
