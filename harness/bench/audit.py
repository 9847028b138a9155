"""What `samebits audit` costs beside reading its checkpoint, and how that grows with the checkpoint."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...backends import reference
from ...backends.native.bits import pack
from ...backends.spec import Recipe
from ...cases.case import Case
from ..audit.run import AuditRequest, audit
from .timing import Measurement, wall_seconds

_FEW_LAYERS = 8


def measure_audit(side: int) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        few, many = (_model(Path(folder) / str(layers), layers, side) for layers in (_FEW_LAYERS, 10 * _FEW_LAYERS))
        works = (partial(_audit, AuditRequest(each.folder)) for each in (few, many))
        small, large, reading = wall_seconds(*works, partial(_read, many.folder))
        against = [_in_a_new_process(each) for each in (few, many)]
        damaged = {}
        for name, damage in _DAMAGES.items():
            damaged[name] = _in_a_new_process(_model(Path(folder) / name, _FEW_LAYERS, side, damage), "failed")
    weights = f"{10 * _FEW_LAYERS} NVFP4 weights of {side}x{side}"
    yield Measurement(
        f"Audit {weights}, alone",
        f"{large / reading:.2f}x the time of reading them, {large / small:.1f}x the time of a tenth",
    )
    (short, low), (long, high) = against
    speed = 10 * _FEW_LAYERS * side * side / long / 1e6
    yield Measurement(
        f"Audit {weights}, against the original",
        f"{speed:.0f} M elements/s, {long / short:.1f}x the time of a tenth; {high:.2f} GiB, and a tenth {low:.2f} GiB",
    )
    ratios = ", ".join(f"{seconds / short:.1f}x" for seconds, _ in damaged.values())
    yield Measurement(
        f"The same for a tenth, damaged throughout: {', '.join(damaged)}",
        f"{ratios} the time of sound weights; {max(memory for _, memory in damaged.values()):.2f} GiB",
    )


def _with_random_bytes(codes: Tensor, share: float) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    random = torch.randint(256, codes.shape, dtype=torch.uint8, generator=generator)
    return torch.where(torch.rand(codes.shape, generator=generator) < share, random, codes)


_DAMAGES = {
    "nibbles swapped": lambda codes: (codes >> 4) | (codes << 4),
    "random codes": partial(_with_random_bytes, share=1),
    "1% of them random": partial(_with_random_bytes, share=0.01),
}


def _model(
    root: Path, layers: int, side: int, damage: Callable[[Tensor], Tensor] = lambda codes: codes
) -> AuditRequest:
    """In ModelOpt's format, with one weight to a layer."""
    task = Case("normal", (side, side), "bf16", 0).task(Recipe.parse("nvfp4"), "cpu")
    output = reference.quantize(task, {})
    quantized = {
        "weight": damage(pack(output.codes, 4)),
        "weight_scale": output.scales.view(torch.float8_e4m3fn),
        "weight_scale_2": task.amaxes.squeeze() / task.recipe.numerator,
    }
    folder, original = root / "quantized", root / "original"
    for path, tensors in ((folder, quantized), (original, {"weight": task.x})):
        path.mkdir(parents=True)
        for layer in range(layers):
            named = {f"model.layers.{layer}.proj.{role}": tensor for role, tensor in tensors.items()}
            save_file(named, path / f"{layer}.safetensors")
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    (original / "config.json").write_text(json.dumps({"model_type": "stack"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "stack", "quantization_config": settings}))
    return AuditRequest(folder, original)


def _audit(request: AuditRequest, expected: str = "passed") -> None:
    if (outcome := audit(request).outcome) != expected:
        raise RuntimeError(f"the audit came out {outcome}, so its time would mean nothing")


def _read(folder: Path) -> None:
    """The library only maps a tensor, so it is copied."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                file.get_tensor(name).clone()


def _in_a_new_process(request: AuditRequest, expected: str = "passed") -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_seconds_and_gibibytes, request, expected).result()


def _seconds_and_gibibytes(request: AuditRequest, expected: str) -> tuple[float, float]:
    start = time.perf_counter()
    _audit(request, expected)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (2**30 if sys.platform == "darwin" else 2**20)
